"""Where the bytes go: budgets, tensor layouts, the pool and its page table."""

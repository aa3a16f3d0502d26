"""Where the bytes go: budgets, tensor layouts, the state's arrays, boxes and shardings."""

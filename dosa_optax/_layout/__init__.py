"""What shapes alone tell: matrices, stacks, pins and shardings, and how state lies beside them."""

"""The budget, the whole state, the four stages, and the two optimizers that join them."""

"""Stepping inside the backward pass (our extension), as LOMO does in PyTorch (arXiv 2306.09782)."""

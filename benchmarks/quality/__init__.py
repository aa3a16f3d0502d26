"""Held-out loss against state bytes, with a tuned learning rate for every optimizer."""

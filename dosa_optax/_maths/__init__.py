"""Array-in, array-out mathematics. Nothing here knows about parameter trees or Optax."""

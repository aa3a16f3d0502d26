"""Only an address: pickles of release 0.1.0 look here for what is now in `_weights`."""

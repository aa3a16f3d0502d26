"""One tensor's update, from arrays to arrays: all the arithmetic that the default runs."""

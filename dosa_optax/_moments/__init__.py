"""Anchors, momentum, one tensor's update and the loop over tensors: all that the default runs."""

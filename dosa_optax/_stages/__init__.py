"""The four gradient transformations that make up DOSA."""

"""Training scripts to run with `python -m examples.NAME`, and the parts that they share."""

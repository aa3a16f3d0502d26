"""Training scripts to run with `python -m examples.NAME`. Each stands alone."""

"""What the benchmarks share: training runs, their records, and tables."""

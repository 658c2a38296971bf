"""What tests and benchmarks share: makers of checkpoints, and ways to look at an output."""

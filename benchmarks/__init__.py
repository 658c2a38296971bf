"""Times optimum-ckpt beside its peers and `cp`. Run `python -m benchmarks --help`."""

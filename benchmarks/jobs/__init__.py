"""Each module here lists its `JOBS`."""

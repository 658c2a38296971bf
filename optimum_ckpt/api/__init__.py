"""The Python API. Each call opens a checkpoint, transforms it and writes it."""

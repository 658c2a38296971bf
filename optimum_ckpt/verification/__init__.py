"""Checks that read every byte of a model: checksums, NaN, and the distance from another model."""

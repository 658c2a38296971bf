"""Checks of a model: checksums, NaN, its class, and its distance from another model."""

"""Checkpoints of GPU training frameworks."""

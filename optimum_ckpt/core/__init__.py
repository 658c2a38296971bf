"""Boxes, lazy tensors and the model: the vocabulary of every other package."""

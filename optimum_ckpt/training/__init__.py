"""Pieces that run inside training. Only this package and the class check of `verify` import torch."""

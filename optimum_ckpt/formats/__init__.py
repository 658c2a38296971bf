"""File formats: bytes to lazy tensors, and back."""

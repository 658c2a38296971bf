"""Large buffers, taken from the system and not from malloc, which would keep them after their use."""

import mmap
from contextlib import suppress

import numpy as np


def fresh_pages(nbytes: int) -> np.ndarray:
    """Zeros, aligned as direct I/O needs."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # it then reaches the disk as a few segments, not a thousand
    return np.frombuffer(memory, np.uint8)

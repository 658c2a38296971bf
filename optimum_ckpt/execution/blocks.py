"""Streams a file's content as blocks, which workers fill and pass on independently."""

from collections.abc import Callable

import numpy as np

from ..core.pages import fresh_pages
from ..core.tensors import LazyTensor
from .threads import in_flight, mapped

BLOCK_BYTES = 4 << 20

OnBlock = Callable[[np.ndarray], object]


def stream(
    content: LazyTensor,
    workers: int,
    *,
    in_worker: Callable[[int, np.ndarray], object] = lambda start, block: None,
    in_order: OnBlock,
    block_bytes: int | None = None,
) -> None:
    """Hands each block to `in_worker`, with its position, and then to `in_order`. Their buffers are reused."""
    size = block_bytes or BLOCK_BYTES
    starts = range(0, content.nbytes, size)
    buffers = [fresh_pages(min(size, content.nbytes)) for _ in starts[: in_flight(workers)]]

    def fill(start: int) -> np.ndarray:
        block = buffers[start // size % len(buffers)][: content.nbytes - start]
        content.read_flat_into(start, block)
        in_worker(start, block)
        return block

    with mapped(fill, starts, workers) as blocks:
        for block in blocks:
            in_order(block)

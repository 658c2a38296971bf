"""Reads a strided array out of flat storage, in few large reads and bounded memory."""

from collections.abc import Callable

import numpy as np

from . import boxes
from .boxes import Shape

SCRATCH_BYTES = 2 << 20
GAP_BYTES = 48 << 10  # reading through a shorter gap is faster than making another call

FlatReader = Callable[[int, np.ndarray], None]  # fills a vector with the elements from a position on


def gather(read: FlatReader, start: int, strides: Shape, out: np.ndarray, *, is_slow: bool = False) -> None:
    """Sets `out[i, j, ...]` to the element at `start + i * strides[0] + j * strides[1] + ...`.

    Where each read `is_slow`, no gap is worth another one.
    """
    if out.flags.c_contiguous and is_row_major(out.shape, strides):
        read(start, out.reshape(-1))
        return

    outer = max((axis for axis in range(out.ndim) if out.shape[axis] > 1), key=strides.__getitem__)
    count, step = out.shape[outer], strides[outer]
    span = len(boxes.flat_span(boxes.whole(out.shape), strides))
    run = span - (count - 1) * step
    is_sparse = not is_slow and (step - run) * out.itemsize > GAP_BYTES
    needed = count * run if is_sparse else span
    if needed * out.itemsize > SCRATCH_BYTES:
        front, back = np.split(out, [count // 2], axis=outer)
        gather(read, start, strides, front, is_slow=is_slow)
        gather(read, start + count // 2 * step, strides, back, is_slow=is_slow)
        return

    scratch = np.empty(needed, out.dtype)
    if is_sparse:
        for number, row in enumerate(scratch.reshape(count, run)):
            read(start + number * step, row)
        strides = (*strides[:outer], run, *strides[outer + 1 :])
    else:
        read(start, scratch)
    out[...] = np.ndarray(out.shape, out.dtype, scratch, strides=[stride * out.itemsize for stride in strides])


def is_row_major(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True

"""Writes a file as aligned blocks, which workers fill and write independently."""

import errno
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from fcntl import F_SETFL, fcntl
from pathlib import Path

import numpy as np

from ..core.tensors import LazyTensor
from .threads import in_flight, mapped

BLOCK_BYTES = 4 << 20
SECTOR_BYTES = 4096
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._buffers = [_page_aligned(BLOCK_BYTES) for _ in range(in_flight(workers))]

    def write(self, content: LazyTensor, path: Path, on_block: Callable[[np.ndarray], object]) -> None:
        """Writes `content` to a new file and flushes it. `on_block` sees the blocks in order."""

        def write_block(start: int) -> np.ndarray:
            buffer = self._buffers[start // BLOCK_BYTES % len(self._buffers)]
            block = buffer[: content.nbytes - start]
            content.read_flat_into(start, block)
            whole_sectors = block.size - block.size % SECTOR_BYTES
            _write_all(descriptor, block[:whole_sectors], start)
            return block

        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if content.nbytes > BLOCK_BYTES:
                _bypass_page_cache(descriptor)
                _reserve(descriptor, content.nbytes)
            block = np.empty(0, np.uint8)
            with mapped(write_block, range(0, content.nbytes, BLOCK_BYTES), self.workers) as blocks:
                for block in blocks:
                    on_block(block)
            tail = content.nbytes % SECTOR_BYTES
            _use_page_cache(descriptor)
            _write_all(descriptor, block[block.size - tail :], content.nbytes - tail)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _page_aligned(nbytes: int) -> np.ndarray:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # a block then reaches the disk as a few segments, not a thousand
    return np.frombuffer(memory, np.uint8)


def _bypass_page_cache(descriptor: int) -> None:
    """Direct writes need no copy and no flush at the end, and do not push the source out of memory."""
    with suppress(AttributeError, OSError):  # not every system and file system has them
        fcntl(descriptor, F_SETFL, os.O_DIRECT)


def _use_page_cache(descriptor: int) -> None:
    fcntl(descriptor, F_SETFL, 0)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Finds a full disk at once, and lets direct writes run side by side."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, nbytes)
    except OSError as error:
        if error.errno in OUT_OF_ROOM:
            raise


def _write_all(descriptor: int, data: np.ndarray, start: int) -> None:
    while data.size:
        try:
            count = os.pwrite(descriptor, data.data, start)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _use_page_cache(descriptor)  # the file system took the flag, but wants another alignment
            count = os.pwrite(descriptor, data.data, start)
        data, start = data[count:], start + count

"""Writes a file to a local or network disk, as fast as it takes it."""

import errno
import os
from contextlib import suppress
from fcntl import F_SETFL, fcntl
from pathlib import Path

import numpy as np

from ..core.tensors import LazyTensor
from . import blocks

SECTOR_BYTES = 4096
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_to_disk(content: LazyTensor, path: Path, workers: int, on_block: blocks.OnBlock) -> None:
    """Creates the file and flushes it."""
    tail: list[tuple[np.ndarray, int]] = []  # direct writes take whole sectors only

    def write(start: int, block: np.ndarray) -> None:
        whole = block.size - block.size % SECTOR_BYTES
        _write_all(descriptor, block[:whole], start)
        if whole < block.size:
            tail.append((block[whole:], start + whole))

    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        if content.nbytes > blocks.BLOCK_BYTES:
            _bypass_page_cache(descriptor)
            _reserve(descriptor, content.nbytes)
        blocks.stream(content, workers, in_worker=write, in_order=on_block)
        _use_page_cache(descriptor)
        for data, start in tail:
            _write_all(descriptor, data, start)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folders(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # not every file system can
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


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

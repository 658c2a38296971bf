"""Source files, and the tensors that lie in them."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG

import numpy as np

from . import boxes
from .boxes import Box, Shape
from .dtypes import UINT8, DType
from .errors import DamagedCheckpointError, unreadable
from .pooled import pooled
from .remote import RemotePath, is_remote
from .strided import gather, is_row_major
from .tensors import LazyTensor, leaves
from .transposed import is_transposed, read_transposed

MAX_OPEN_FILES = 96
MAX_DIMENSIONS = 12
MAX_BROADCAST = 1 << 24  # elements that a tensor may have beyond its storage, as `expand` makes them


class _Descriptor:
    """Closes when the last reader lets go of it."""

    number = -1

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)


_open = pooled(_Descriptor, MAX_OPEN_FILES)


@dataclass(frozen=True)
class File:
    """A file as it was when we first looked. It holds no descriptor, so any number of them can be in use."""

    path: Path
    size: int
    modified: int
    identity: tuple[int, int] = field(repr=False)  # the same under every name and link

    @staticmethod
    def at(path: Path) -> "File":
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        if not S_ISREG(status.st_mode):
            raise DamagedCheckpointError(f"{path} is not a regular file.")
        return File(path, status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino))

    def read(self, start: int, length: int) -> bytes:
        self.require(start, length)
        data = bytearray(length)
        self.read_into(start, memoryview(data))
        return bytes(data)

    def read_into(self, start: int, buffer: memoryview) -> None:
        try:
            if isinstance(self.path, RemotePath):
                data = self.path.read_range(start, start + buffer.nbytes) if buffer.nbytes else b""
                if len(data) != buffer.nbytes:
                    raise self._changed()
                buffer.cast("B")[:] = data
                return
            descriptor = _open(self.path)
            while (count := os.preadv(descriptor.number, [buffer], start)) < buffer.nbytes:
                if not count:
                    raise self._changed()
                start, buffer = start + count, buffer.cast("B")[count:]
        except OSError as error:
            raise unreadable(self.path, error) from error

    def require(self, start: int, length: int) -> None:
        if start < 0 or length < 0:
            raise DamagedCheckpointError(f"{self.path} is malformed: it has a negative offset or length.")
        if start + length > self.size:
            raise DamagedCheckpointError(
                f"{self.path} is cut short: it has {self.size:,} bytes and needs {start + length:,}. "
                "Copy it again, or use another checkpoint."
            )

    def require_unchanged(self) -> None:
        now = File.at(self.path)
        if (now.size, now.modified) != (self.size, self.modified):  # some network mounts renumber their inodes
            raise self._changed()

    def _changed(self) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.path} changed while it was being read. Wait for the save to finish.")


@dataclass(frozen=True)
class Storage:
    """A run of bytes in a file, with the CRC-32 that its container records, if any."""

    file: File
    start: int
    nbytes: int
    crc: int | None = None

    def __post_init__(self) -> None:
        self.file.require(self.start, self.nbytes)

    @staticmethod
    def of_file(path: Path) -> "Storage":
        file = File.at(path)
        return Storage(file, 0, file.size)

    def tensor(self, dtype: DType, shape: Shape, offset: int = 0, strides: Shape | None = None) -> "Stored":
        """The tensor at `offset`, once it is known to lie inside. Offset and strides count elements."""
        if len(shape) > MAX_DIMENSIONS:
            raise ValueError(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
        if not all(type(number) is int and 0 <= number < 1 << 56 for number in (offset, *shape, *(strides or ()))):
            raise ValueError("a tensor's offset, shape or stride is not a natural number")
        shape, strides, size, span = _layout(shape, strides)
        available = self.nbytes // dtype.itemsize
        if (size and offset + span > available) or size > available + MAX_BROADCAST:
            raise ValueError(f"a tensor of shape {list(shape)} reaches beyond its {self.nbytes:,} stored bytes")
        return Stored(dtype, shape, self, offset, strides)

    def as_bytes(self) -> "Stored":
        return self.tensor(UINT8, (self.nbytes,))


@lru_cache(maxsize=256)  # layers and experts repeat the same few, and then share these tuples
def _layout(shape: Shape, strides: Shape | None) -> tuple[Shape, Shape, int, int]:
    """The shape and strides, the number of elements, and how many they span."""
    if math.prod(filter(None, shape)) >= 1 << 56:  # even if it is empty, its strides must fit in 64 bits
        raise ValueError("a tensor's shape is too large")
    strides = boxes.row_major_strides(shape) if strides is None else strides
    return shape, strides, math.prod(shape), boxes.flat_span(boxes.whole(shape), strides).stop


@dataclass(frozen=True)
class Stored(LazyTensor):
    """Bytes in a file. Build it with `Storage.tensor`."""

    storage: Storage
    offset: int
    strides: Shape

    @property
    def crc(self) -> int | None:
        """The CRC-32 of exactly these values, where the container happens to record it."""
        is_whole = self.nbytes == self.storage.nbytes and is_row_major(self.shape, self.strides)
        return self.storage.crc if is_whole else None

    def read_into(self, box: Box, out: np.ndarray) -> None:
        if is_transposed(self.shape, self.strides):
            read_transposed(self._gather, self, self.shape, box, out)
        else:
            self._gather(box, out)

    @property
    def remote_file(self) -> Path | None:
        return self.storage.file.path if is_remote(self.storage.file.path) else None

    def _gather(self, box: Box, out: np.ndarray) -> None:
        start = self.offset + boxes.flat_span(box, self.strides).start
        gather(self._read_flat, start, self.strides, out, is_slow=self.remote_file is not None)

    def _read_flat(self, position: int, out: np.ndarray) -> None:
        self.storage.file.read_into(self.storage.start + position * out.itemsize, out.data)


def storages_of(tensors: Iterable[LazyTensor]) -> set[Storage]:
    return {tensor.storage for tensor in leaves(tensors) if isinstance(tensor, Stored)}


def files_of(tensors: Iterable[LazyTensor]) -> set[File]:
    return {tensor.storage.file for tensor in leaves(tensors) if isinstance(tensor, Stored)}


def inside(folder: Path, name: str) -> Path:
    """The path that a checkpoint's metadata calls `name`. The test is on the text, so the Hub cache's links work."""
    relative = Path(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise DamagedCheckpointError(f"The metadata in {folder} names {name!r}, which is outside the checkpoint.")
    return folder / relative

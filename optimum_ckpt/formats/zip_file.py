"""Uncompressed zip archives, as torch writes them.

`zipfile` cannot tell where an entry's bytes lie or write them out of order, and a checkpoint can hold tens of
thousands of archives, so the few records involved are handled here. They are defined in PKWARE's APPNOTE.TXT.
"""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..core.boxes import Box
from ..core.computed import Reduction
from ..core.content import join_bytes
from ..core.dtypes import UINT32
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError
from ..core.files import File, Storage
from ..core.tensors import Constant, LazyTensor

LOCAL_MAGIC, CENTRAL_MAGIC = b"PK\x03\x04", b"PK\x01\x02"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
LOCAL = struct.Struct("<4s22xHH")  # magic, name length, extra length
CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")  # magic, method, CRC, two sizes, three lengths, local header's offset
END = struct.Struct("<4s4xHHII2x")  # magic, two counts, the directory's size and offset
END64 = struct.Struct("<4sQHH8xQQQQ")  # magic, own size, two versions, two counts, the directory's size and offset
LOCATOR = struct.Struct("<4s4xQI")  # magic, END64's offset, disks
SEE_ZIP64 = 0xFFFFFFFF
ZIP64_VERSION = 45
MAX_DIRECTORY_BYTES = 256 << 20
PEEK_BYTES = 1024
ALIGNMENT = 64


Entry = tuple[int, int, int, int]  # the local header's offset, the size, the CRC and the compression method


class Zip:
    """The archive in `size` bytes of `file`, from `start`."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size
        # All the metadata of a one-tensor archive lies in these two reads.
        self._tail_start = max(0, size - PEEK_BYTES)
        self._head = file.read(start, min(size, PEEK_BYTES))
        self._tail = file.read(start + self._tail_start, size - self._tail_start)
        self.entries = self._read_directory()

    def storage(self, name: str) -> Storage:
        header, nbytes, crc, method = self.entries[name]
        if method:
            raise UnsupportedCheckpointError(f"{self.file.path} has been compressed. Load and save it again in torch.")
        magic, name_length, extra_length = LOCAL.unpack(self._bytes(header, LOCAL.size))
        start = header + LOCAL.size + name_length + extra_length
        if magic != LOCAL_MAGIC or start + nbytes > self.size:
            raise ValueError(f"the entry {name} is not where the directory says")
        return Storage(self.file, self.start + start, nbytes, crc or None)  # torch can be told to write 0

    def size_of(self, name: str) -> int | None:
        return self.entries[name][1] if name in self.entries else None

    def read(self, name: str, most: int) -> bytes:
        storage = self.storage(name)
        if storage.nbytes > most:
            raise ValueError(f"the entry {name} is larger than the {most:,} bytes allowed")
        data = self._bytes(storage.start - self.start, storage.nbytes)
        if storage.crc not in (None, zlib.crc32(data)):
            raise ValueError(f"the entry {name} fails its CRC")
        return data

    def _bytes(self, start: int, length: int) -> bytes:
        if start + length <= len(self._head):
            return self._head[start : start + length]
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:length]
        return self.file.read(self.start + start, length)

    def _read_directory(self) -> dict[str, Entry]:
        end = self._tail.rfind(END_MAGIC, 0, max(0, len(self._tail) - END.size + len(END_MAGIC)))
        if end < 0:
            raise DamagedCheckpointError(
                f"{self.file.path} is cut short: its zip directory is gone. Copy it again, or use another checkpoint."
            )
        *_, length, offset = END.unpack_from(self._tail, end)
        if self._tail.startswith(LOCATOR_MAGIC, end - LOCATOR.size):
            _, end64, _ = LOCATOR.unpack_from(self._tail, end - LOCATOR.size)
            *_, length, offset = END64.unpack(self._bytes(end64, END64.size))
        if length > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its zip directory claims {length:,} bytes")

        directory, position, entries = self._bytes(offset, length), 0, {}
        while position < length:
            magic, method, crc, packed, nbytes, named, extended, commented, header = CENTRAL.unpack_from(
                directory, position
            )
            if magic != CENTRAL_MAGIC:
                raise ValueError("its zip directory is corrupt")
            name = position + CENTRAL.size
            extra = name + named
            if SEE_ZIP64 in (nbytes, packed, header):
                nbytes, packed, header = _widened((nbytes, packed, header), directory[extra : extra + extended])
            entries[directory[name:extra].decode("utf-8", "replace")] = header, nbytes, crc, method
            position = extra + extended + commented
        return entries


def _widened(numbers: tuple[int, ...], extra: bytes) -> list[int]:
    """`numbers`, with those that overflowed 32 bits taken from the zip64 field of `extra`."""
    while (field := struct.unpack_from("<HH", extra))[0] != 1:
        extra = extra[4 + field[1] :]
    wide = iter(struct.unpack_from(f"<{numbers.count(SEE_ZIP64)}Q", extra, 4))
    return [next(wide) if number == SEE_ZIP64 else number for number in numbers]


def zip_bytes(entries: Iterable[tuple[str, LazyTensor]]) -> LazyTensor:
    """The content of a zip64 archive whose entries are aligned as torch aligns them."""
    body: list[LazyTensor] = []
    directory: list[LazyTensor] = []
    position = count = 0
    for text, content in entries:
        name, crc = text.encode(), Crc32.of(content)
        before_crc = struct.pack("<5H", ZIP64_VERSION, 0, 0, 0, 0x21)  # no flags, stored, 1 January 1980
        after_crc = struct.pack("<IIH", SEE_ZIP64, SEE_ZIP64, len(name))

        extra = struct.pack("<HHQQ", 1, 16, content.nbytes, content.nbytes)
        padding = -(position + LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
        extra += struct.pack(f"<2sH{padding}x", b"FB", padding)
        local = after_crc + struct.pack("<H", len(extra)) + name + extra
        body += [Constant.of_bytes(LOCAL_MAGIC + before_crc), crc, Constant.of_bytes(local), content]

        extra = struct.pack("<HHQQQ", 1, 24, content.nbytes, content.nbytes, position)
        central = after_crc + struct.pack("<H10xI", len(extra), SEE_ZIP64) + name + extra
        made_by = struct.pack("<H", ZIP64_VERSION)
        directory += [Constant.of_bytes(CENTRAL_MAGIC + made_by + before_crc), crc, Constant.of_bytes(central)]
        position += sum(part.nbytes for part in body[-4:])
        count += 1

    length = sum(part.nbytes for part in directory)
    end = END64.pack(END64_MAGIC, END64.size - 12, ZIP64_VERSION, ZIP64_VERSION, count, count, length, position)
    end += LOCATOR.pack(LOCATOR_MAGIC, position + length, 1)
    end += END.pack(END_MAGIC, 0xFFFF, 0xFFFF, SEE_ZIP64, SEE_ZIP64)
    return join_bytes([*body, *directory, Constant.of_bytes(end)])


@dataclass(frozen=True)
class Crc32(Reduction):
    @staticmethod
    def of(source: LazyTensor) -> "Crc32":
        return Crc32(UINT32, (), source)

    def partial(self, box: Box) -> tuple[int, int]:
        values = self.source.read(box)
        return zlib.crc32(values.data), values.nbytes

    def combine(self, partials: list[tuple[int, int]]) -> np.ndarray:
        total = 0
        for crc, nbytes in partials:
            total = _multiply(total, _power_of_x(8 * nbytes)) ^ crc
        return np.array(total, np.uint32)


def _multiply(a: int, b: int) -> int:
    """The product of two polynomials modulo CRC-32's. The top bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (0xEDB88320 if b & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << 31 - exponent
    return _multiply(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))

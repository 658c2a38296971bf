"""The GGUF container: typed metadata, a table of tensors, then their data, each aligned.

The gguf package supplies the types. Its writer needs whole tensors and packs arrays one item at a time, and its reader
makes several NumPy arrays per token, so the bytes are handled here.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from ..core.boxes import Shape
from ..core.content import join_bytes
from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ..core.files import MAX_DIMENSIONS, File, Storage
from ..core.tensors import Constant, LazyTensor

MAX_HEADER_BYTES = 100_000_000
MAX_ENTRIES = 1 << 16
READ_AHEAD = 1 << 20
LENGTH = struct.Struct("<Q")
FLOAT_TYPES = {
    GGMLQuantizationType.F32: FLOAT32,
    GGMLQuantizationType.F16: FLOAT16,
    GGMLQuantizationType.BF16: BFLOAT16,
}
SCALARS = {kind: np.dtype(scalar) for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}


@dataclass(frozen=True)
class Encoded:
    """A tensor as the file holds it: floats, or rows of bytes."""

    kind: GGMLQuantizationType
    data: LazyTensor

    @property
    def shape(self) -> Shape:
        is_float = self.kind in FLOAT_TYPES
        return self.data.shape if is_float else gguf.quant_shape_from_byte_shape(self.data.shape, self.kind)


def gguf_bytes(metadata: Mapping[str, GGUFValue], tensors: Mapping[str, Encoded]) -> LazyTensor:
    """The content of a file."""
    header = bytearray(struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(tensors), len(metadata)))
    for key, entry in metadata.items():
        header += _string(key) + struct.pack("<I", entry.type)
        for part in _value(entry):
            header += part
    position = 0
    for name, tensor in tensors.items():
        shape = tensor.shape
        header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], tensor.kind, position)
        position += tensor.data.nbytes + len(_padding(tensor.data.nbytes))
    parts = [Constant.of_bytes(bytes(header)), *(tensor.data for tensor in tensors.values())]
    return join_bytes(each for part in parts for each in (part, Constant.of_bytes(_padding(part.nbytes))))


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % gguf.GGUF_DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    data = text.encode()
    return LENGTH.pack(len(data)) + data


def _value(entry: GGUFValue) -> Iterator[bytes]:
    kind, items = entry.type, [entry.value]
    if kind == GGUFValueType.ARRAY:
        kind, items = GGUFValueType.get_type(entry.value[0]), entry.value
        yield struct.pack("<IQ", kind, len(items))
    if kind == GGUFValueType.STRING:
        yield from map(_string, items)
    else:
        yield struct.pack(f"<{len(items)}{SCALARS[kind].char}", *items)


def read_gguf(file: File) -> tuple[dict[str, Encoded], dict[str, Any]]:
    """The tensors, and the metadata other than arrays."""
    header = _Header(file)
    with parsing(file.path):
        magic, version, tensor_count, key_count = header.numbers("IIQQ")
        if magic != gguf.GGUF_MAGIC:
            raise DamagedCheckpointError(f"{file.path} is not a GGUF file.")
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            raise UnsupportedCheckpointError(f"{file.path} has the unsupported GGUF version {version}.")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise ValueError(f"it claims more than {MAX_ENTRIES:,} entries")
        metadata = {header.string(): header.value() for _ in range(key_count)}
        table = {header.string(): header.tensor_entry() for _ in range(tensor_count)}
        alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        start = header.position + -header.position % alignment
        tensors = {name: _stored(file, start + offset, kind, shape) for name, (shape, kind, offset) in table.items()}
    return tensors, {key: value for key, value in metadata.items() if value is not None}


def _stored(file: File, start: int, kind: GGMLQuantizationType, shape: Shape) -> Encoded:
    dtype = FLOAT_TYPES.get(kind, UINT8)
    shape = shape if kind in FLOAT_TYPES else gguf.quant_shape_to_byte_shape(shape, kind)
    return Encoded(kind, Storage(file, start, math.prod(shape) * dtype.itemsize).tensor(dtype, shape))


class _Header:
    """Reads from the start of a file, whose header does not say how long it is."""

    def __init__(self, file: File) -> None:
        self.file, self.position, self._data = file, 0, bytearray()

    def take(self, length: int) -> bytearray:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            if self.position > MAX_HEADER_BYTES:
                raise ValueError(f"its header claims more than {MAX_HEADER_BYTES:,} bytes")
            self.file.require(start, length)
            stop = min(self.position + READ_AHEAD, self.file.size)
            self._data += self.file.read(len(self._data), stop - len(self._data))
        return self._data[start : self.position]

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def string(self) -> str:
        return self.take(*LENGTH.unpack(self.take(LENGTH.size))).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(*self.numbers("I"))
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return np.frombuffer(self.take(SCALARS[kind].itemsize), SCALARS[kind]).item()
        item, count = self.numbers("IQ")
        if item == GGUFValueType.STRING:
            for _ in range(count):
                self.string()
        else:
            self.take(count * SCALARS[GGUFValueType(item)].itemsize)
        return None

    def tensor_entry(self) -> tuple[Shape, GGMLQuantizationType, int]:
        (dimensions,) = self.numbers("I")
        if not 0 < dimensions <= MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        *shape, kind, offset = self.numbers(f"{dimensions}QIQ")
        return tuple(shape[::-1]), GGMLQuantizationType(kind), offset

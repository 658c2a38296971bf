"""The safetensors format: a length, a JSON header, then the tensors end to end.

We handle the header ourselves only because the library works on whole tensors.
"""

import json
import math
import struct

from ..core.content import join_bytes
from ..core.dtypes import DTYPES
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ..core.files import File, Storage
from ..core.model import Tensors
from ..core.tensors import Constant, LazyTensor

MAX_HEADER_BYTES = 100_000_000  # the library's own limit
LENGTH = struct.Struct("<Q")
BY_CODE = {dtype.code: dtype for dtype in DTYPES}


def read_safetensors(file: File) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors and the metadata."""
    (length,) = LENGTH.unpack(file.read(0, LENGTH.size))
    if length > MAX_HEADER_BYTES:
        raise DamagedCheckpointError(f"{file.path} is malformed: its header claims {length:,} bytes.")
    tensors: dict[str, LazyTensor] = {}
    with parsing(file.path):
        header = json.loads(file.read(LENGTH.size, length))
        metadata = header.pop("__metadata__", None) or {}
        position = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in BY_CODE:
                raise UnsupportedCheckpointError(f"{name} in {file.path} has the unsupported dtype {entry['dtype']}.")
            start, stop = entry["data_offsets"]
            storage = Storage(file, LENGTH.size + length + position, int(stop - start))
            tensors[name] = storage.tensor(BY_CODE[entry["dtype"]], tuple(entry["shape"]))
            if start != position or tensors[name].nbytes != storage.nbytes:
                raise ValueError(f"the offsets of {name} do not match the shapes")
            position += storage.nbytes
        if LENGTH.size + length + position != file.size:
            raise ValueError("bytes follow the last tensor")
    return tensors, metadata


def safetensors_bytes(tensors: Tensors) -> LazyTensor:
    """The content of a file that holds `tensors`."""
    # No padding is allowed, so tensors of awkward length go last, where they misalign no other.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, 8))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name in names:
        tensor = tensors[name]
        offsets = position, position + tensor.nbytes
        header[name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": offsets}
        position += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return join_bytes([Constant.of_bytes(LENGTH.pack(len(text)) + text), *(tensors[name] for name in names)])

"""Lays out a state dict as `torch.save` would, without torch."""

import pickle
import struct

from ..core.boxes import row_major_strides
from ..core.model import Tensors
from ..core.tensors import Constant, LazyTensor
from .zip_file import zip_bytes


def torch_bytes(tensors: Tensors) -> LazyTensor:
    """The content of a file that `torch.load(weights_only=True)` reads as `tensors`."""
    items = b"".join(_value(name) + _tensor(str(key), tensor) for key, (name, tensor) in enumerate(tensors.items()))
    state_dict = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
    return zip_bytes(
        [
            ("archive/data.pkl", Constant.of_bytes(state_dict)),
            ("archive/byteorder", Constant.of_bytes(b"little")),
            *((f"archive/data/{key}", tensor) for key, tensor in enumerate(tensors.values())),
            ("archive/version", Constant.of_bytes(b"3\n")),
        ]
    )


# Pickle can only name what it can import, so the few opcodes are spelled out.
def _tensor(key: str, tensor: LazyTensor) -> bytes:
    if tensor.dtype.storage:
        builder, storage, count, dtype = "v2", _global("torch", tensor.dtype.storage), tensor.size, []
    else:
        builder, storage, count = "v3", _global("torch.storage", "UntypedStorage"), tensor.nbytes
        dtype = [_global("torch", tensor.dtype.name)]
    arguments = _tuple(
        _tuple(_value("storage"), storage, _value(key), _value("cpu"), _value(count)) + pickle.BINPERSID,
        _value(0),
        _tuple(*map(_value, tensor.shape)),
        _tuple(*map(_value, row_major_strides(tensor.shape))),
        pickle.NEWFALSE,
        _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        *dtype,
    )
    return _global("torch._utils", f"_rebuild_tensor_{builder}") + arguments + pickle.REDUCE


def _value(value: str | int) -> bytes:
    if isinstance(value, int):
        return pickle.LONG1 + struct.pack("<Bq", 8, value)
    text = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE

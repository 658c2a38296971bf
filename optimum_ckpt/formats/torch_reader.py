"""Reads what `torch.save` writes, in the zip form and the legacy form, without torch."""

from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..core.dtypes import BY_NAME, DTYPES, UINT8, DType
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ..core.files import File, Storage, Stored
from . import inert_pickle
from .inert_pickle import Global, Instance, Truncated, unpickle
from .zip_file import LOCAL_MAGIC, Zip

LEGACY_MAGIC = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")
LFS_MAGIC = b"version https://git-lfs"
TENSOR_BUILDERS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
PARAMETER_BUILDERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
STORAGE_DTYPES = {f"torch.{dtype.storage}": dtype for dtype in DTYPES if dtype.storage}
STORAGE_DTYPES["torch.storage.UntypedStorage"] = UINT8
CACHED_PICKLE_BYTES = 256 << 10


class TorchArchive(ABC):
    """A saved object. `root` is its inert tree, which must not be changed; `tensor` opens a tensor found in it."""

    file: File
    root: Any

    def tensor(self, value: Any, name: str) -> Stored:
        """The tensor that `value` stands for. `name` is for messages."""
        if (record := tensor_record(value)) is None:
            raise UnsupportedCheckpointError(f"{name} in {self.file.path} is not a plain tensor: {describe(value)}.")
        with parsing(self.file.path):
            storage, offset, shape, strides, *rest = record.args
            _, storage_type, key, *_ = storage.args
            dtype = dtype_of(rest[2] if record.name.endswith("v3") else storage_type)
            return self._storage(key).tensor(dtype, tuple(shape), offset, tuple(strides))

    @abstractmethod
    def _storage(self, key: str) -> Storage: ...


class ZipArchive(TorchArchive):
    def __init__(self, file: File, start: int, size: int) -> None:
        self.file = file
        with parsing(file.path):
            self._zip = Zip(file, start, size)
            self._folder = next(iter(self._zip.entries), "").partition("/")[0]
            if f"{self._folder}/data.pkl" not in self._zip.entries:
                raise UnsupportedCheckpointError(f"{file.path} is a zip archive, but not one that torch.save wrote.")
            if self._zip.size_of(f"{self._folder}/byteorder") not in (None, len("little")):
                raise _big_endian(file)
            data = self._zip.read(f"{self._folder}/data.pkl", inert_pickle.MAX_BYTES)
            self.root, _ = (_unpickle_cached if len(data) <= CACHED_PICKLE_BYTES else unpickle)(data)

    def _storage(self, key: str) -> Storage:
        return self._zip.storage(f"{self._folder}/data/" + key)


# Ranks, and pieces of one shape, repeat the same pickle byte for byte.
_unpickle_cached = lru_cache(maxsize=32)(unpickle)


class LegacyArchive(TorchArchive):
    """Five pickles, then each storage as an element count and its bytes."""

    def __init__(self, file: File) -> None:
        self.file, self._storages = file, {}
        with parsing(file.path):
            (_, _, system, self.root, keys), position = self._read_pickles()
            if not system["little_endian"]:
                raise _big_endian(file)
            ids = {found.args[2]: found.args for found in _persistent_ids(self.root)}
            for key in keys:
                _, storage_type, _, _, count, *_ = ids[key]
                self._storages[key] = Storage(file, position + 8, int(count) * dtype_of(storage_type).itemsize)
                position += 8 + self._storages[key].nbytes

    def _read_pickles(self) -> tuple[list[Any], int]:
        # Nothing says how long the pickles are.
        for length in (1 << 20, 16 << 20, inert_pickle.MAX_BYTES):
            data, position, found = self.file.read(0, min(length, self.file.size)), 0, []
            try:
                for _ in range(5):
                    value, position = unpickle(data, position)
                    found.append(value)
            except Truncated:
                continue
            return found, position
        raise ValueError("its pickles are cut short, corrupt or too long")

    def _storage(self, key: str) -> Storage:
        return self._storages[key]


def open_archive(path: Path) -> TorchArchive:
    file = File.at(path)
    return archive_in(file, file.read(0, min(file.size, 32)))


def archive_in(file: File, head: bytes) -> TorchArchive:
    """The archive that fills `file`, whose first bytes are `head`."""
    if head.startswith(LOCAL_MAGIC):
        return ZipArchive(file, 0, file.size)
    if head.startswith(LEGACY_MAGIC):
        return LegacyArchive(file)
    if head.startswith(b"GGUF"):
        raise UnsupportedCheckpointError(f"{file.path} is a GGUF file, which only `ckpt verify` reads.")
    if head.startswith(LFS_MAGIC):
        raise DamagedCheckpointError(f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    file.require(0, len(LEGACY_MAGIC))
    raise DamagedCheckpointError(f"{file.path} is not a weights file: neither torch.save nor safetensors wrote it.")


def tensor_record(value: Any) -> Instance | None:
    """The call that rebuilds `value`, if it is a plain tensor or parameter."""
    if type(value) is Instance and value.name in PARAMETER_BUILDERS and value.args:
        value = value.args[0]
    if type(value) is Instance and value.name == "torch._tensor._rebuild_from_type_v2":
        match value.args:
            case (Global(builder), Global("torch.Tensor"), tuple(args), _):  # a tensor with attributes
                value = Instance(builder, args)
    return value if type(value) is Instance and value.name in TENSOR_BUILDERS else None


def dtype_of(name: Global) -> DType:
    """The dtype that a pickled dtype or storage class stands for."""
    dtype = STORAGE_DTYPES.get(name.name) or BY_NAME.get(name.name.removeprefix("torch."))
    if dtype is None:
        raise UnsupportedCheckpointError(f"Tensors of type {name.name} are not supported.")
    return dtype


def describe(value: Any) -> str:
    """What a pickled value is, for a message."""
    if isinstance(value, Instance | Global):
        return f"the pickle names {value.name}, which was not run"
    return f"it is of type {type(value).__name__}"


def _persistent_ids(root: Any) -> list[Instance]:
    waiting, seen, found = [root], set(), []
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Instance):
            found += [value] if value.name == "persistent_id" else []
            waiting += [value.args, value.state, value.items]
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            waiting += value
    return found


def _big_endian(file: File) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{file.path} was saved on a big-endian machine, which is not supported.")

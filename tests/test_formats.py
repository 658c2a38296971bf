"""Our readers against the real writers, our writers against the real readers, and both against bad bytes."""

import argparse
import collections
import io
import json
import pickle
import struct
import zipfile
import zlib
from contextlib import suppress
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ckpt import CheckpointError, DamagedCheckpointError, UnsupportedCheckpointError
from optimum_ckpt.core import tensors
from optimum_ckpt.core.dtypes import DTYPES
from optimum_ckpt.formats.inert_pickle import Instance, unpickle
from optimum_ckpt.formats.safetensors_file import safetensors_bytes
from optimum_ckpt.formats.torch_writer import torch_bytes
from optimum_ckpt.formats.weight_files import read_weights
from optimum_ckpt.formats.zip_file import Crc32

from .support.lazy import lazy, to_torch
from .support.outputs import assert_same_tensors, tensors_in

WRITERS = {
    "zip": torch.save,
    "zip, protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@st.composite
def state_dicts(draw):
    state = {}
    for name in draw(st.lists(st.text(min_size=1, max_size=8), min_size=1, max_size=5, unique=True)):
        dtype, shape = getattr(torch, draw(st.sampled_from(DTYPES)).name), draw(st.lists(st.integers(0, 3), max_size=3))
        state[name] = (torch.arange(torch.Size(shape).numel()).reshape(shape) % 7).float().to(dtype)
    return state


def read_back(path):
    return {name: to_torch(tensor) for name, tensor in read_weights(path).items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("formats") / "poids é.bin"


@settings(max_examples=30)
@given(state_dicts(), st.sampled_from(list(WRITERS)))
def test_reads_what_the_libraries_write(path, state, writer):
    WRITERS[writer](state, path)
    assert_same_tensors(read_back(path), state)


@settings(max_examples=40)
@given(state_dicts())
def test_the_libraries_read_what_we_write(tmp_path_factory, state):
    folder, described = tmp_path_factory.mktemp("written"), {name: lazy(tensor) for name, tensor in state.items()}
    (folder / "model.safetensors").write_bytes(safetensors_bytes(described).read())
    assert_same_tensors(tensors_in(folder), state)

    (folder / "archive").write_bytes(torch_bytes(described).read())
    assert zipfile.ZipFile(folder / "archive").testzip() is None
    assert_same_tensors(read_back(folder / "archive"), state)
    for mmap in (False, True):
        assert_same_tensors(torch.load(folder / "archive", weights_only=True, mmap=mmap), state)


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_views_parameters_and_shared_storage(path, writer):
    base = torch.arange(60.0).reshape(6, 10)
    tagged = base[0].clone()
    tagged.note = "an attribute"
    state = collections.OrderedDict(
        whole=torch.nn.Parameter(base),
        transposed=base.t(),
        inner=base[2:5, 3:9:2],
        expanded=base[1, :1].expand(4),
        tagged=tagged,
    )
    state._metadata = {"": {"version": 1}}
    WRITERS[writer](state, path)
    assert_same_tensors(read_back(path), {name: tensor.detach() for name, tensor in state.items()})


@given(st.binary(max_size=300), st.integers(1, 64))
def test_crc_of_pieces_is_the_crc_of_the_whole(data, piece):
    with patch.object(tensors, "PIECE", piece):
        assert Crc32.of(tensors.Constant.of_bytes(data)).read() == zlib.crc32(data)


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=300),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.tuples(st.integers()), inner)
    ),
    max_leaves=20,
)


@given(plain_values, st.integers(2, 5))
def test_plain_pickles_read_as_pickle_reads_them(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert unpickle(b"xx" + data + b"yy", 2) == ([value, value], 2 + len(data))


@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_become_inert_records(protocol):
    found, _ = unpickle(
        pickle.dumps(argparse.Namespace(rate=0.5, counts=collections.defaultdict(list, a=[1])), protocol)
    )
    assert (type(found), found.name, found.attributes["rate"]) == (Instance, "argparse.Namespace", 0.5)
    assert found.attributes["counts"].items == {"a": [1]}


def archive_of(data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        archive.writestr("archive/data.pkl", data)
    return buffer.getvalue()


def safetensors_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


BAD_FILES = {
    "empty": (b"", "cut short"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    "gguf": (b"GGUF\x03\x00\x00\x00{" + bytes(30), "is a GGUF file"),
    "web page": (b"<!DOCTYPE html><html>Not found</html>", "not a weights file"),
    "huge header": (struct.pack("<Q", 1 << 60) + b"{}", "header claims"),
    "deep header": (safetensors_of(b'{"a":' + b"[" * 100_000), "malformed"),
    "short data": (safetensors_of({"a": entry()}, bytes(7)), "cut short"),
    "trailing data": (safetensors_of({"a": entry()}, bytes(9)), "bytes follow"),
    "overlap": (safetensors_of({"a": entry(), "b": entry()}, bytes(16)), "offsets of"),
    "wrong shape": (safetensors_of({"a": entry(shape=(1,))}), "offsets of a"),
    "negative shape": (safetensors_of({"a": entry(shape=(-1, -2))}), "natural number"),
    "huge empty shape": (safetensors_of({"a": entry((0, 1 << 55, 1 << 55), (0, 0))}, b""), "too large"),
    "unknown dtype": (safetensors_of({"a": entry(dtype="F4")}), "unsupported dtype F4"),
    "deep key": (archive_of(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."), "nested too deeply"),
    "deep value": (archive_of(b"\x80\x02)" + b"\x85" * 200_000 + b"."), "nested too deeply"),
    "huge memo index": (archive_of(b"\x80\x02Nr\xff\xff\xff\xff."), "not a state dict"),
    "huge string": (archive_of(b"\x80\x02X\xff\xff\xff\x7fab"), "cut short"),
    "extension opcode": (archive_of(b"\x80\x02\x82\x01."), "opcode 0x82"),
    "compressed": (archive_of(pickle.dumps({}), zipfile.ZIP_DEFLATED), "compressed"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file(path, name):
    content, message = BAD_FILES[name]
    path.write_bytes(content)
    with pytest.raises((DamagedCheckpointError, UnsupportedCheckpointError), match=message) as caught:
        read_weights(path)
    assert path.name in str(caught.value)


@settings(max_examples=400)
@given(
    st.sampled_from(list(WRITERS)),
    st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_corrupt_bytes_raise_only_our_errors(path, writer, changes):
    WRITERS[writer]({"a": torch.ones(2, 3), "b": torch.ones(1).bfloat16()}, path)
    content = bytearray(path.read_bytes())
    for place, value in changes:
        content[int(place * len(content))] = value
    path.write_bytes(content)
    with suppress(CheckpointError):
        assert all(tensor.read().shape == tensor.shape for tensor in read_weights(path).values())

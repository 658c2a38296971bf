"""Edits that keep a file's outer layers sound, so that the code behind them is reached."""

import io
import json
import pickle
import pickletools
import struct
import zipfile
from functools import cache

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 4096, 1 << 24, (1 << 31) - 1, 1 << 40, 1 << 55, 1 << 63, 10**400, -(10**400)]
TEXTS = ["", "x", "1", "../x", "a\0b", "\ud800", "llama", "mixtral", "gpt2", "a_" * 50_000, "module." * 30_000]
VALUES = [*NUMBERS, *TEXTS, None, True, False, 0.5, 1e300, float("nan"), float("inf"), [], {}, [[]], [1], {"a": {}}]
VALUES += [["x"], [None], [1 << 40] * 2, [0, 1 << 40], json.loads("[" * 600 + "]" * 600)]
KEYS = ["architectures", "auto_map", "quantization_config", "text_config", "head_dim", "is_encoder_decoder"]
KEYS += ["_name_or_path", "torch_dtype", "rope_scaling", "sliding_window", "num_local_experts", "mlp_only_layers"]
KEYS += ["n_layer", "best_global_step", "__metadata__"]

_SLOT = struct.pack("<I", 1 << 30)
DEEP_TUPLE = pickle.EMPTY_TUPLE + pickle.TUPLE1 * 200_000
DOUBLED_TUPLE = pickle.EMPTY_TUPLE + (pickle.LONG_BINPUT + _SLOT + pickle.LONG_BINGET + _SLOT + pickle.TUPLE2) * 60
PICKLED = [pickle.dumps(value, 3)[2:-1] for value in (*NUMBERS, None, True, 0.5, float("inf"), (), (1 << 40, 0))]
PICKLED += [b"X" + struct.pack("<I", len(raw)) + raw for raw in (t.encode(errors="surrogatepass") for t in TEXTS)]
PICKLED += [pickle.EMPTY_LIST, pickle.EMPTY_DICT, b"ca\nb\n", b"ca\nb\n)R", DEEP_TUPLE, DOUBLED_TUPLE]


def damaged(name, data, choices):
    """`choices` has `pick(sequence)`, and is false once it has run out."""
    if choices.pick(range(8)) == 7 or name.endswith(".gguf"):
        return _bytes(data, choices)
    if name.endswith(".json"):
        return _json(data, choices)
    if name.endswith(".safetensors"):
        stop = 8 + int.from_bytes(data[:8], "little")
        header = _json(data[8:stop], choices)
        return struct.pack("<Q", len(header)) + header + data[stop:]
    if name.endswith(".distcp"):
        return _bytes(data, choices)
    return _archive(data, choices) if data.startswith(b"PK") else _pickles(data, choices)


def _bytes(data, choices):
    data, places = bytearray(data), range(-min(len(data), 2048), min(len(data), 2048))  # headers and directories
    while choices:
        place = choices.pick(places) % len(data)
        patch = choices.pick([bytes([choices.pick(range(256))]), b"\xff" * 4, b"\xff" * 8, bytes(4)])
        data[place : place + len(patch)] = patch
    return bytes(data)


def _json(data, choices):
    root = json.loads(data)
    while choices:
        parent, key = root, choices.pick([*root, *KEYS])
        child = root.get(key)
        while child and isinstance(child, dict | list) and choices.pick(range(6)):
            parent, key = child, choices.pick(list(child) if isinstance(child, dict) else range(len(child)))
            child = parent[key]
        parent[key] = json.loads(json.dumps(choices.pick(VALUES)))
        if choices.pick(range(12)) == 11:
            moved = parent.pop(key) if child is None else (parent.pop(key), child)[1]
            if isinstance(parent, dict) and choices.pick(range(2)):
                parent[choices.pick(TEXTS)] = moved
    return json.dumps(root).encode()


def _archive(data, choices):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, _pickles(source.read(name), choices) if name.endswith(".pkl") else source.read(name))
    return result.getvalue()


def _pickles(data, choices):
    """Swaps whatever an opcode leaves on the stack for another value, or the opcode for another of the file's."""
    parts, results = _opcodes(data)
    edited = list(parts)
    while choices:
        place = choices.pick(results)
        if choices.pick(range(4)) == 3:
            edited[place] = choices.pick(parts)
        else:
            edited[place] += pickle.POP + choices.pick(PICKLED)
    return b"".join(edited)


@cache
def _opcodes(data):
    stream, found = io.BytesIO(data), []
    while data.startswith(pickle.PROTO, stream.tell()):  # a legacy archive is several pickles, then the storages
        found += pickletools.genops(stream)
    starts = [start for _, _, start in found] + [stream.tell()]
    parts = [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    return parts, [n for n, (code, _, _) in enumerate(found) if code.stack_after and code.name != "MARK"]

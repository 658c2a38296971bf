"""Between a transformers model and a GGUF file: names, the order of rows, and the parts put together."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import gguf
from gguf import MODEL_ARCH, GGUFWriter
from gguf import GGMLQuantizationType as Type

from ...core.errors import UnsupportedCheckpointError, parsing
from ...core.files import File
from ...core.model import Model
from ...core.tensors import LazyTensor
from ...formats.gguf_file import FLOAT_TYPES, Encoded, gguf_bytes, read_gguf
from ...formats.weight_files import CONFIG_NAME
from . import KINDS
from .architecture import ARCHITECTURES, architecture_of, describe
from .blocks import decoded
from .vocabulary import add_vocabulary
from .weights import encode_weights

OUTER_MODULES = ("model.embed_tokens", "model.norm", "lm_head")
LAYER_MODULES = (
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{part}" for part in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
)
ROPE_DIVISORS = f"{gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS]}.weight"


def convert(model: Model, kind: str, ignore: Sequence[str], pre_tokenizer: str | None) -> tuple[LazyTensor, Model]:
    with parsing(Path(CONFIG_NAME)):
        writer = GGUFWriter(None, architecture_of(model))  # it only collects the metadata
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_file_type(KINDS[kind])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        weights, notes = encode_weights(model, Type[kind.upper()], ignore)
        writer.add_size_label(gguf.size_label(sum(math.prod(tensor.shape) for tensor in weights.values()), 0, 0, 0))
        divisors, context_notes = describe(model, writer)
        notes += context_notes + add_vocabulary(model, writer, pre_tokenizer)

        metadata = writer.kv_data[0]
        names = _gguf_names(writer.arch, model.setting("num_hidden_layers"))
        head = metadata[gguf.Keys.Rope.DIMENSION_COUNT.format(arch=writer.arch)].value
        tensors = {} if divisors is None else {ROPE_DIVISORS: Encoded(Type.F32, divisors)}
        for name, tensor in weights.items():
            is_rotated = _has_paired_rows(writer.arch, name)
            tensors[names[name]] = _transposed(tensor, 2, head // 2) if is_rotated else tensor
        content = gguf_bytes(metadata, tensors)

    counts = Counter(tensor.kind.name for tensor in tensors.values())
    notes.append(f"Tensor types: {', '.join(f'{count} {name}' for name, count in counts.most_common())}.")
    return content, Model({name: tensor.data for name, tensor in tensors.items()}, model.config, {}, tuple(notes))


def restore(path: Path) -> Model:
    stored, metadata = read_gguf(File.at(path))
    if (architecture := metadata.get(gguf.Keys.General.ARCHITECTURE, "nameless")) not in ARCHITECTURES.values():
        raise UnsupportedCheckpointError(f"{path} holds a {architecture} model, which cannot be read.")
    readable = {*FLOAT_TYPES, *(Type[kind.upper()] for kind in KINDS)}
    stored.pop(ROPE_DIVISORS, None)
    tensors = {}
    with parsing(path):
        layers = min(metadata[gguf.Keys.LLM.BLOCK_COUNT.format(arch=architecture)], len(stored))
        names = {ours: theirs for theirs, ours in _gguf_names(architecture, layers).items()}
        for name, tensor in stored.items():
            if name not in names or tensor.kind not in readable:
                raise UnsupportedCheckpointError(f"{name} ({tensor.kind.name}) in {path} cannot be read.")
            if _has_paired_rows(architecture, names[name]):
                head = metadata[gguf.Keys.Rope.DIMENSION_COUNT.format(arch=architecture)]
                tensor = _transposed(tensor, head // 2, 2)
            tensors[names[name]] = decoded(tensor, name)
    return Model(tensors)


def _gguf_names(architecture: str, layers: int) -> dict[str, str]:
    known = gguf.get_tensor_name_map(MODEL_ARCH[architecture.upper()], layers)
    modules = [*OUTER_MODULES, *(f"model.layers.{n}.{module}" for n in range(layers) for module in LAYER_MODULES)]
    return {f"{m}.{part}": f"{known[m]}.{part}" for m in modules if m in known for part in ("weight", "bias")}


def _has_paired_rows(architecture: str, name: str) -> bool:
    """RoPE rotates row i of a head with row i + half in transformers, and with its neighbour in llama.cpp's Llama."""
    return architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")


def _transposed(tensor: Encoded, first: int, second: int) -> Encoded:
    """Each head's rows, laid out as `first` x `second` and read the other way. Blocks lie within rows, so may move."""
    data = tensor.data
    rows = data.shape[0]
    grid = data.reshape((rows // (first * second), first, second, data.size // rows))
    return replace(tensor, data=grid.permute(0, 2, 1, 3).reshape(data.shape))

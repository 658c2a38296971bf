"""Sorts an adapter's tensors by what they are for."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from ...core.dtypes import FLOAT32, FLOATS
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model
from ...core.numeric import cast
from ...core.tensors import LazyTensor
from .extract import FROZEN_WRAPPER, PEFT_PREFIX
from .settings import Settings

FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
REPLACED_TOKEN_ROWS = ".token_adapter.trainable_tokens_original"  # PEFT's own copy, for undoing a merge
# Saving biases or embeddings repeats tensors of `modules_to_save` under these names, at times with the adapter's.
REPEATS = (re.compile(r"\.modules_to_save(?=\.)"), re.compile(r"\.modules_to_save\.[^.]+(?=\.)"))


@dataclass(frozen=True)
class Factors:
    """One LoRA layer, in float32. `b @ a` is (outputs, inputs), whatever the layout of the weight."""

    path: str  # has a `base_layer` for each LoRA layer around this one
    a: LazyTensor
    b: LazyTensor
    is_embedding: bool
    magnitude: LazyTensor | None
    bias: LazyTensor | None

    @property
    def module(self) -> str:
        return self.path.replace(".base_layer", "")


@dataclass(frozen=True)
class Parts:
    factors: list[Factors] = field(default_factory=list)
    copies: dict[str, LazyTensor] = field(default_factory=dict)  # of the base's own tensors: biases, embeddings
    trained: dict[str, LazyTensor] = field(default_factory=dict)  # `modules_to_save`, which no longer share weights
    token_rows: dict[str, LazyTensor] = field(default_factory=dict)  # by module

    @property
    def names(self) -> list[str]:
        """The base tensors that it speaks of."""
        modules = [*(factors.module for factors in self.factors), *self.token_rows]
        return [*(f"{module}.weight" for module in modules), *self.copies, *self.trained]


def sort_parts(adapter: Model, settings: Settings) -> Parts:
    parts, layers = Parts(), defaultdict[str, dict[str, LazyTensor]](dict)
    for stored, tensor in adapter.tensors.items():
        name = stored.removeprefix(PEFT_PREFIX)
        plain = FROZEN_WRAPPER.sub("", name)
        if not tensor.size:
            raise DamagedCheckpointError(f"{stored} is empty. Was it saved from one rank of a sharded model?")
        if match := FACTOR.fullmatch(name):
            if tensor.dtype not in FLOATS:
                raise UnsupportedCheckpointError(f"{stored} is stored as {tensor.dtype}, which cannot be merged.")
            layers[match[1]][match[2]] = cast(tensor, FLOAT32, stored)
        elif name.endswith(TOKEN_ROWS):
            parts.token_rows[name.removesuffix(TOKEN_ROWS)] = tensor
        elif any(repeat.search(stored) and repeat.sub("", stored) in adapter.tensors for repeat in REPEATS):
            continue
        elif plain == name and settings.is_saved_whole(name):
            parts.trained[name] = tensor
        elif not name.endswith(REPLACED_TOKEN_ROWS):
            parts.copies[plain] = tensor
    if not layers:
        raise DamagedCheckpointError(f"The adapter holds no LoRA matrices, only {some(adapter.tensors) or 'a config'}.")
    parts.factors.extend(_factors(path, tensors, settings) for path, tensors in layers.items())
    return parts


def _factors(path: str, tensors: dict[str, LazyTensor], settings: Settings) -> Factors:
    is_embedding = "lora_embedding_A" in tensors
    expected = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
    expected += ["lora_magnitude_vector"] if settings.get("use_dora") else []
    expected += ["lora_B.bias"] if settings.get("lora_bias") and not is_embedding else []
    for kind in expected:
        if kind not in tensors:
            raise DamagedCheckpointError(f"The adapter lacks {path}.{kind}, which its config calls for.")
    for kind in tensors.keys() - expected:
        raise DamagedCheckpointError(f"The adapter's {path}.{kind} would be left unused: its config does not use it.")
    a, b = (tensors[kind] for kind in expected[:2])
    if len(a.shape) < 2 or b.shape[1:] != (a.shape[0], *[1] * (len(a.shape) - 2)):
        raise DamagedCheckpointError(f"The factors of {path}, {list(b.shape)} and {list(a.shape)}, do not multiply.")
    return Factors(path, a, b, is_embedding, tensors.get("lora_magnitude_vector"), tensors.get("lora_B.bias"))

"""A model as it travels from a backend, through transforms, to a writer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .dtypes import FLOATS, DType
from .tensors import LazyTensor

Config = Mapping[str, Any]
Tensors = Mapping[str, LazyTensor]

DEFAULT_ADAPTER = "default"


@dataclass(frozen=True)
class Model:
    """Named tensors with their config: a transformers model, or a PEFT adapter and its adapter_config.json."""

    tensors: Tensors
    config: Config | None = None
    files: Mapping[str, LazyTensor] = field(default_factory=dict)  # tokenizer and the like, as bytes, by file name
    notes: tuple[str, ...] = ()  # what was found, repaired or left out, for the summary

    @property
    def dtype(self) -> DType | None:
        """The float dtype of most parameters."""
        sizes: Counter[DType] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS:
                sizes[tensor.dtype] += tensor.size
        return max(sizes, key=sizes.__getitem__, default=None)

    @property
    def is_transformers(self) -> bool:
        """Whether the config is a transformers one, whose keys mean what we take them to."""
        return isinstance(self.setting("model_type"), str)

    @property
    def architecture(self) -> str | None:
        """The first class that the config names."""
        return next(iter(self.setting("architectures", [])), None)

    @property
    def is_causal(self) -> bool:
        """Whether the config names a causal language model."""
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in self.setting("architectures", []))

    @property
    def is_packed(self) -> bool:
        """Whether the weights are quantized. A model in BitNet's online mode says so too, but holds dense ones."""
        return bool(self.setting("quantization_config")) and not self.is_online_bitnet

    @property
    def is_online_bitnet(self) -> bool:
        settings = self.setting("quantization_config", {})
        keys = ("quant_method", "linear_class", "quantization_mode")
        return [settings.get(key) for key in keys] == ["bitnet", "autobitlinear", "online"]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def setting(self, key: str, default: Any = None) -> Any:
        """A value of the config; `default` where it is absent or null."""
        value = (self.config or {}).get(key)
        return default if value is None else value

    def with_tensors(self, tensors: Tensors) -> "Model":
        return replace(self, tensors=tensors)

    def with_settings(self, **settings: Any) -> "Model":
        return self if self.config is None else replace(self, config={**self.config, **settings})

    def without_settings(self, *keys: str) -> "Model":
        if self.config is None:
            return self
        return replace(self, config={key: value for key, value in self.config.items() if key not in keys})

    def noting(self, *notes: str) -> "Model":
        return replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class Checkpoint:
    """What a backend found: a model, adapters, or both."""

    format: str
    model: Model  # without tensors where only adapters were saved
    adapters: Mapping[str, Model] = field(default_factory=dict)
    parallelism: Mapping[str, int] = field(default_factory=dict)  # such as {"tp": 8, "pp": 2}
    replicas: Mapping[str, Sequence[LazyTensor]] = field(default_factory=dict)  # copies that ought to be equal
    folder: Path | None = None  # where the config is, or would be
    step: int | None = None

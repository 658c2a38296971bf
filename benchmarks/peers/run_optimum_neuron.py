"""Runs optimum-neuron's consolidation where there is no Neuron SDK: CHECKPOINT OUTPUT.

Whatever it imports from the SDK is an empty class, except the two through which it reads xser files.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SDK = ("neuronx_distributed", "torch_xla")


class Arena:
    """torch_xla's ToXlaTensorArena, for a flat state dict."""

    def __init__(self, load: Any, is_reference: Any) -> None:
        self.load, self.is_reference = load, is_reference

    def transform(self, state: dict[str, Any]) -> dict[str, Any]:
        references = {name: value for name, value in state.items() if self.is_reference(value)}
        return {**state, **dict(zip(references, self.load(list(references.values())), strict=True))}


class AbsentSdk:
    """A finder and loader for `sys.meta_path`."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {"ToXlaTensorArena": Arena}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in SDK else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = self.attribute

    def attribute(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.classes.setdefault(name, type(name, (), {"__init__": lambda *_, **__: None}))


os.environ |= {"USE_TORCH_XLA": "0", "HF_HUB_OFFLINE": "1"}
for early in ("transformers.modeling_utils", "transformers.utils.fx"):  # they must find torch_xla absent
    import_module(early)
sys.meta_path.insert(0, AbsentSdk())
training = import_module("optimum.neuron.models.training")
training.consolidate_model_parallel_checkpoints_to_unified_checkpoint(*sys.argv[1:])

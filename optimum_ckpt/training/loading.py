"""Loads a checkpoint's lazy tensors into a live torch model, strictly."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..core.compare import identical
from ..core.errors import OptionError, some
from ..core.model import Model, Tensors
from ..core.tensors import LazyTensor
from ..transforms.names import WRAPPERS
from .saving import identity_of

BATCH_BYTES = 256 << 20
UNTIED = "tied in the model only"


def misfit(tensors: Tensors, state: Mapping[str, Any]) -> str | None:
    """Why `tensors` are not exactly this state dict. A tied weight needs only one of its names."""
    state = {WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    aliases = defaultdict(list)
    for name, tensor in state.items():
        aliases[identity_of(tensor) if torch.is_tensor(tensor) else name].append(name)
    present = [[name for name in names if name in tensors] for names in aliases.values()]
    problems = {
        "missing": [names[0] for names, found in zip(aliases.values(), present, strict=True) if not found],
        "unexpected": [name for name in tensors if name not in state],
        "of another shape": [name for name in tensors if name in state and tensors[name].shape != state[name].shape],
        UNTIED: [name for names in present for name in names[1:] if not identical(tensors[name], tensors[names[0]])],
    }
    return "; ".join(f"{problem}: {some(names)}" for problem, names in problems.items() if names) or None


def refusal(model: Any, reason: str) -> OptionError:
    return OptionError(f"The checkpoint does not fit this {type(model).__name__} ({reason}). Nothing was loaded.")


def load_tensors(model: Any, tensors: Tensors) -> None:
    """For tensors that fit. They pass through `load_state_dict` in batches, so the model is never held twice."""
    batch, size = {}, 0
    for name in model.state_dict():
        if (tensor := tensors.get(WRAPPERS.sub("", name))) is not None:
            batch[name], size = to_torch(tensor), size + tensor.nbytes
        if size >= BATCH_BYTES:
            model.load_state_dict(batch, strict=False)
            batch, size = {}, 0
    model.load_state_dict(batch, strict=False)


def load_adapters(model: Any, adapters: Mapping[str, Model]) -> None:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    for name, adapter in adapters.items():
        if name not in (getattr(model, "peft_config", None) or {}):
            raise refusal(model, f"it has no adapter called {name!r}; pass a PEFT model or a class, or merge_lora=True")
        has_embeddings = any(".base_layer." in key and "embed" in key for key in adapter.tensors)
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=has_embeddings or "auto")
        if reason := misfit(adapter.tensors, state):
            raise refusal(model, reason)
        for setting in ("lora_alpha", "use_rslora"):
            saved, live = adapter.setting(setting), getattr(model.peft_config[name], setting, None)
            if saved is not None and saved != live:
                raise refusal(model, f"its {setting} is {live}, and the adapter was trained with {saved}")
    for name, adapter in adapters.items():
        set_peft_model_state_dict(model, {key: to_torch(each) for key, each in adapter.tensors.items()}, name)


def to_torch(tensor: LazyTensor) -> Any:
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.from_numpy(tensor.read().reshape(-1).view("u1")).view(dtype).reshape(tensor.shape)

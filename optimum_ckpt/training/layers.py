"""Finds a model's stack of layers by its structure."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..core.errors import OptionError, some

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}


def find_layers(model: Any, name: str | None = None) -> list[Any]:
    """The layers in the list called `name`, or else in the only list that can be the model's decoder."""
    stacks = dict(_stacks(model, ""))
    if name is not None:
        lists = {path: each for path, each in model.named_modules() if isinstance(each, CONTAINERS)}
        found = {path: each for path, each in lists.items() if _plain(path) == _plain(name)}
        found = found or {path: each for path, each in lists.items() if _plain(path).endswith(_plain(name))}
        if not found:
            raise OptionError(f"The model has no list of layers called {name!r}. It has: {some(stacks) or 'none'}.")
    else:
        found = _likeliest(stacks, getattr(model, "config", None))
    if not found:
        raise OptionError(f"No list of layers was found in {type(model).__name__}. Name one with `layers`.")
    if len(found) > 1:
        raise OptionError(f"The model has several lists of layers: {some(found, 6)}. Name one with `layers`.")
    return list(next(iter(found.values())).children())


def _stacks(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The outermost lists. Those further in hold a layer's experts or parts."""
    children = dict(module.named_children())
    is_uniform = len(children) > 1 and len({type(child) for child in children.values()}) == 1
    if isinstance(module, nn.ModuleList) or (isinstance(module, CONTAINERS) and is_uniform):
        if next(module.parameters(), None) is not None:
            yield path, module
        return
    for name, child in children.items():
        yield from _stacks(child, f"{path}.{name}" if path else name)


def _likeliest(stacks: dict[str, Any], config: Any) -> dict[str, Any]:
    # A layer has parts; a list of heads or embeddings holds bare modules.
    stacks = {
        path: stack for path, stack in stacks.items() if any(list(layer.children()) for layer in stack.children())
    } or stacks
    if not hasattr(config, "get_text_config") or getattr(config, "is_encoder_decoder", False):
        return stacks
    depth = getattr(config.get_text_config(), "num_hidden_layers", None)
    return {path: stack for path, stack in stacks.items() if len(stack) == depth} or stacks


def _plain(path: str) -> str:
    return "".join(f".{part}" for part in path.split(".") if part not in WRAPPER_NAMES)

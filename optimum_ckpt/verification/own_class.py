"""Holds a custom model's names and shapes against the class that the user names. It imports torch."""

import inspect
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, OptionError, findings
from ..core.model import Model


def require_fit(model: Model, reference: str) -> None:
    """Checks strictly against the user's own class, "package.module:Class", built from the model's config."""
    state = _build(_import(reference), model.config or {}).state_dict(keep_vars=True)
    stored = {id(state[name]) for name in model.tensors if name in state}  # a shared parameter is saved once
    problems = findings(
        {
            "Missing": [name for name, tensor in state.items() if id(tensor) not in stored],
            "Not in the class": [name for name in model.tensors if name not in state],
            "Of another shape": [
                f"{name} ({list(tensor.shape)}, not {list(state[name].shape)})"
                for name, tensor in model.tensors.items()
                if name in state and tensor.shape != tuple(state[name].shape)
            ],
        }
    )
    if problems:
        raise DamagedCheckpointError(f"The checkpoint does not fit {reference}. {' '.join(problems)}")


def _import(reference: str) -> type:
    module, _, name = reference.partition(":")
    if not name:
        raise OptionError(f"--model-class must look like package.module:Class, not {reference!r}.")
    sys.path.insert(0, here := str(Path.cwd()))  # as `python -m` would; a console script does not
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise OptionError(f"Cannot import --model-class {reference}: {error}.") from error
    finally:
        sys.path.remove(here)


def _build(model_class: type, config: Mapping[str, Any]) -> Any:
    """Passes the config as PyTorchModelHubMixin does."""
    import torch

    parameters = inspect.signature(model_class.__init__).parameters  # type: ignore[misc]
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {key: value for key, value in config.items() if takes_all or key in parameters}
    if "config" in parameters:
        arguments.setdefault("config", dict(config))
    if decode := getattr(model_class, "_decode_arg", None):  # the mixin turns dicts back into dataclasses
        arguments = {
            key: decode(parameters[key].annotation, value) if key in parameters else value
            for key, value in arguments.items()
        }
    try:
        try:
            with torch.device("meta"):
                return model_class(**arguments)
        except (RuntimeError, NotImplementedError):  # its constructor reads values, as in `linspace(...).item()`
            return model_class(**arguments)
    except Exception as error:
        raise OptionError(f"Cannot build {model_class.__name__} from the config: {error!r}.") from error

"""Holds a model's names and shapes against its class. This is the one part of the API that imports torch."""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, OptionError, some
from ..core.model import Model


def require_fit(model: Model, reference: str) -> None:
    """Checks strictly against the user's own class, "package.module:Class", built from the model's config."""
    state = _build(_import(reference), model.config or {}).state_dict(keep_vars=True)
    stored = {id(state[name]) for name in model.tensors if name in state}  # a shared parameter is saved once
    problems = _problems(
        missing=[name for name, tensor in state.items() if id(tensor) not in stored],
        unexpected=[name for name in model.tensors if name not in state],
        misshapen=[
            f"{name} ({list(tensor.shape)}, not {list(state[name].shape)})"
            for name, tensor in model.tensors.items()
            if name in state and tensor.shape != tuple(state[name].shape)
        ],
    )
    if problems:
        raise DamagedCheckpointError(f"The checkpoint does not fit {reference}. {' '.join(problems)}")


def transformers_problems(model: Model) -> list[str] | None:
    """What transformers' own loader finds wrong, on the meta device. None where it has no class for the model."""
    import torch
    import transformers

    name = next(iter(model.setting("architectures", [])), "")
    if model.setting("model_type") not in transformers.CONFIG_MAPPING or model.setting("auto_map"):
        return None
    with _silence():
        try:
            config = transformers.CONFIG_MAPPING[model.setting("model_type")].from_dict(
                _only_shapes(model.config or {})
            )
            model_class: Any = getattr(transformers, name, None) if name else transformers.MODEL_MAPPING[type(config)]
            if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
                return None
            state = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.tensors.items()}
            # By default, transformers 5 fetches kernels from the Hub.
            options = {
                "device_map": "meta",
                "use_kernels": False,
                "output_loading_info": True,
                "ignore_mismatched_sizes": True,
            }
            _, report = model_class.from_pretrained(
                None, config=config, state_dict=state, dtype=torch.float32, **options
            )
        except Exception as error:  # whatever the class raises is the finding
            return [f"transformers cannot load it: {' '.join(str(error).split())[:300]}"]
    misshapen = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    # BitNet's layers can bring norms of their own, which the plain class lacks.
    unexpected = [name for name in report["unexpected_keys"] if not name.endswith(".rms_norm.weight")]
    return _problems(sorted(report["missing_keys"]), sorted(unexpected), sorted(misshapen))


def _only_shapes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that make transformers fetch kernels or other code."""
    return {
        key: _only_shapes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(
            word in str(key)
            for word in ("implementation", "kernel_config", "use_kernels", "auto_map", "quantization_config")
        )
    }


def _problems(missing: list[str], unexpected: list[str], misshapen: list[str]) -> list[str]:
    found = {"Missing": missing, "Not in the class": unexpected, "Of another shape": misshapen}
    return [f"{kind}: {some(names)}." for kind, names in found.items() if names]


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


@contextmanager
def _silence() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

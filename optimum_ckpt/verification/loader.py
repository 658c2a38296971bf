"""Asks transformers' own loader about a model's config, names and shapes. It imports torch."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core.errors import findings
from ..core.model import Model


def transformers_problems(model: Model) -> list[str] | None:
    """What transformers' own loader finds wrong, on the meta device. None where it has no class for the model."""
    import torch
    import transformers

    name = model.architecture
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
    found = {"Missing": report["missing_keys"], "Not in the class": unexpected, "Of another shape": misshapen}
    return findings({fault: sorted(names) for fault, names in found.items()})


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

"""Undoes the settings that only training wanted."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..core.model import Config, Model
from ..core.tensors import Constant
from ..formats.json_file import json_bytes
from ..formats.weight_files import GENERATION_CONFIG_NAME

FOR_INFERENCE = {"use_cache": True, "output_router_logits": False}
DROPPED = ("gradient_checkpointing", "_attn_implementation_autoset", "_name_or_path")  # the last is a local path


def for_inference(model: Model) -> Model:
    if not model.config or not model.is_transformers:
        return model
    files = dict(model.files)
    with suppress(KeyError, ValueError, AttributeError):  # absent, or not ours to judge
        generation = json.loads(files[GENERATION_CONFIG_NAME].read().tobytes())
        if generation.get("use_cache") is False:
            files[GENERATION_CONFIG_NAME] = Constant.of_bytes(json_bytes(generation | {"use_cache": True}))
    changes = [f"{key} to {value}" for key, value in FOR_INFERENCE.items() if model.setting(key, value) != value]
    model = replace(model, config=_cleaned(model.config), files=files)
    return model.noting(f"Set {' and '.join(changes)}, for inference.") if changes else model


def _cleaned(config: Config) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and "model_type" in value else FOR_INFERENCE.get(key, value)
        for key, value in config.items()
        if key not in DROPPED
    }

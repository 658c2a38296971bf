"""Rebuilds `TrainingArguments` from training_args.bin, without running its pickle."""

from dataclasses import MISSING, fields
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers
from transformers import debug_utils, trainer_utils, training_args
from transformers.trainer_pt_utils import AcceleratorConfig

from ..core.errors import DamagedCheckpointError, parsing
from ..formats.inert_pickle import Global, Instance
from ..formats.torch_reader import describe, open_archive
from .log import logger

ENUMS = {
    f"{value.__module__}.{value.__name__}": value
    for module in (debug_utils, trainer_utils, training_args)
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Enum)
}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# What `__post_init__` derives from the machine that trained. The device is found again on first use.
MACHINE_STATE = {"distributed_state": None, "deepspeed_plugin": None, "fsdp_plugin_args": None, "local_rank": -1}


class _Foreign(Exception):
    """A value that only its own class could rebuild."""


def read_training_arguments(path: Path) -> Any:
    """The constructor is left out, as in unpickling: it would claim devices and refuse bf16 on a laptop."""
    root = open_archive(path).root
    if not isinstance(root, Instance) or "output_dir" not in root.attributes:
        raise DamagedCheckpointError(f"{path} does not hold training arguments: {describe(root)}.")
    is_seq2seq = "predict_with_generate" in root.attributes
    kind = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(kind)
    }

    values: dict[str, Any] = {}
    rebuilt: dict[int, Any] = {}
    with parsing(path):
        for name, value in root.attributes.items():
            # Settings of a subclass or of another version stay as attributes, unless they would hide a method.
            if name.startswith("_") or name in MACHINE_STATE or (name not in defaults and hasattr(kind, name)):
                continue
            try:
                values[name] = _rebuild(value, rebuilt)
            except _Foreign as foreign:
                if name in defaults:
                    logger.warning(f"`{name}` in {path} is left at its default: {foreign}.")

    arguments = object.__new__(kind)
    vars(arguments).update(defaults | _derived(values) | values | MACHINE_STATE)
    if not isinstance(arguments.accelerator_config, AcceleratorConfig):
        arguments.accelerator_config = AcceleratorConfig()
    return arguments


def _derived(values: dict[str, Any]) -> dict[str, Any]:
    """What transformers 5 computes from the other settings, and files from version 4 or from Neuron lack."""
    return {
        "mixed_precision": next((name for name in ("fp16", "bf16") if values.get(name)), "no"),
        "activation_checkpointing": values.get("gradient_checkpointing", False),
        "activation_checkpointing_kwargs": values.get("gradient_checkpointing_kwargs"),
    }


def _rebuild(value: Any, rebuilt: dict[int, Any]) -> Any:
    """Each object once, since a few bytes of pickle can mention one a billion times."""
    if id(value) not in rebuilt:
        rebuilt[id(value)] = _convert(value, rebuilt)
    return rebuilt[id(value)]


def _convert(value: Any, rebuilt: dict[int, Any]) -> Any:
    match value:
        case list() | tuple():
            return type(value)(_rebuild(item, rebuilt) for item in value)
        case dict():
            return {_rebuild(key, rebuilt): _rebuild(item, rebuilt) for key, item in value.items()}
        case Global(name) if name in DTYPES:
            return DTYPES[name]
        case Instance(name, (str(choice),)) if name.startswith("transformers."):
            return next((member for member in ENUMS.get(name, ()) if member.value == choice), choice)
        case Instance(name, parts) if name.startswith("pathlib."):
            return str(PurePosixPath(*parts))
        case Instance("transformers.trainer_pt_utils.AcceleratorConfig"):
            known = value.attributes.keys() & {field.name for field in fields(AcceleratorConfig)}
            return AcceleratorConfig(**{name: _rebuild(value.attributes[name], rebuilt) for name in known})
        case Instance() | Global():
            raise _Foreign(describe(value))
    return value

"""Decides what a checkpoint with adapters becomes, and finds the base model for a merge."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..backends.hints import Hints
from ..backends.locate import as_path, is_hub_id, locate
from ..backends.side_files import overlay
from ..core.errors import CheckpointNotFoundError, OptionError, parsing, some
from ..core.model import Checkpoint, Model
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME
from .opening import checked, open_checkpoint, replica_notes
from .options import Options, Place


@dataclass(frozen=True)
class Contents:
    """What is to be written: a model, or adapters beside a model without tensors, which has the tokenizer."""

    model: Model
    adapters: dict[str, Model] = field(default_factory=dict)
    base_model: str | None = None  # the Hub id, where one is known


def contents_of(checkpoint: Checkpoint, options: Options, *, merge_by_default: bool) -> Contents:
    model = checkpoint.model.noting(*replica_notes(checkpoint))
    if not checkpoint.adapters:
        if options.merge_lora or options.base_model is not None or options.lora_alpha:
            raise OptionError("The checkpoint holds no LoRA adapter, so the LoRA options do not apply to it.")
        return Contents(model)

    if options.merge_lora if options.merge_lora is not None else merge_by_default:
        return _merged(replace(checkpoint, model=model), options)
    adapters = dict(checkpoint.adapters)
    if options.base_model is not None:
        base = str(options.base_model if is_hub_id(options.base_model) else as_path(options.base_model))
        adapters = {name: adapter.with_settings(base_model_name_or_path=base) for name, adapter in adapters.items()}
    if model.tensors:
        model = model.noting(f"Left out the {len(model.tensors)} tensors of the base model; --merge-lora uses them.")
    named = next(iter(adapters.values())).setting("base_model_name_or_path")
    return Contents(model.with_tensors({}), adapters, hub_id(named))


def hub_id(name: object) -> str | None:
    return name if isinstance(name, str) and "/" in name and is_hub_id(name) else None


def _merged(checkpoint: Checkpoint, options: Options) -> Contents:
    from ..transforms.lora.merge import merge_adapter

    (_, adapter), *others = checkpoint.adapters.items()
    if others:
        raise OptionError(
            f"The checkpoint has several adapters ({some(checkpoint.adapters, 10)}). Choose with --adapter."
        )
    own, named = checkpoint.model, adapter.setting("base_model_name_or_path")
    if options.base_model is not None:
        named = options.base_model
        base, origin = _open_base(locate(named), options), f"{named} (from --base-model)"
    elif own.tensors:
        described = (
            own if own.config or not named else Hints(_locate_named(checkpoint, adapter, weights=False)).model({})
        )
        base, origin = checked(replace(described, tensors=own.tensors, notes=())), "the checkpoint's frozen weights"
    elif named:
        path = _locate_named(checkpoint, adapter, weights=True)
        base, origin = _open_base(path, options), f"{named if hub_id(named) else path} (from {ADAPTER_CONFIG_NAME})"
    else:
        raise OptionError("The adapter does not name its base model. Pass --base-model PATH_OR_ID.")

    with parsing(Path(ADAPTER_CONFIG_NAME)):
        merged = merge_adapter(base, adapter, options.target_dtype)
    notes = dict.fromkeys((*own.notes, *adapter.notes, f"Merged the adapter into {origin}.", *merged.notes))
    return Contents(replace(merged, files=overlay(base.files, own.files), notes=tuple(notes)), {}, hub_id(named))


def _locate_named(checkpoint: Checkpoint, adapter: Model, *, weights: bool) -> Path:
    """A relative path was relative to where training started, which is usually above the checkpoint."""
    name = str(adapter.setting("base_model_name_or_path"))
    above = [parent / name for parent in (checkpoint.folder.parents if checkpoint.folder else ())]
    place: Place = next((path for path in (as_path(name), *above) if (path / CONFIG_NAME).is_file()), name)
    try:
        return locate(place, weights=weights, revision=adapter.setting("revision"))
    except CheckpointNotFoundError as error:
        raise OptionError(f"The adapter's base model, {name}, was not found. Pass --base-model PATH_OR_ID.") from error


def _open_base(path: Path, options: Options) -> Model:
    base = open_checkpoint(path, Options(config=options.config))
    if not base.model.tensors:
        raise OptionError(f"The base model {path} is itself an adapter. Pass --base-model with a full model.")
    return checked(base.model) if base.adapters else base.model

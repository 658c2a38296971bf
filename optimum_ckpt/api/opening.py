"""From a path to a checked model, or adapters, with the names that `save_pretrained` writes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..backends import read_checkpoint
from ..backends.hints import Hints
from ..backends.locate import locate
from ..core.compare import identical
from ..core.errors import DamagedCheckpointError, OptionError, parsing, some
from ..core.model import DEFAULT_ADAPTER, Checkpoint, Config, Model
from ..formats.json_file import read_json
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME
from ..transforms.completeness import check_complete
from ..transforms.experts import split_experts
from ..transforms.lora import extract
from ..transforms.names import restore_head_name, strip_owner, strip_wrappers
from ..transforms.ties import settle_ties
from .options import Options


def open_checkpoint(path: Path, options: Options, outer: Sequence[Path] = ()) -> Checkpoint:
    checkpoint = describe_checkpoint(path, options, outer)
    adapters = checkpoint.adapters
    if options.adapter is not None:
        if options.adapter not in adapters:
            raise OptionError(f"{path} has no adapter {options.adapter!r}. It has: {some(adapters, 10) or 'none'}.")
        adapters = {options.adapter: adapters[options.adapter]}
    adapters = {name: extract.with_alpha(adapter, options.lora_alpha) for name, adapter in adapters.items()}
    # An adapter's frozen weights are checked when a merge needs them.
    return replace(checkpoint, model=checkpoint.model if adapters else checked(checkpoint.model), adapters=adapters)


def describe_checkpoint(path: Path, options: Options, outer: Sequence[Path] = ()) -> Checkpoint:
    """The part of opening that reads no weights."""
    config = None if options.config is None else locate(options.config, weights=False)
    checkpoint = read_checkpoint(path, Hints(config, options.weights, tuple(outer)))
    if not checkpoint.model.tensors and not any(adapter.tensors for adapter in checkpoint.adapters.values()):
        raise DamagedCheckpointError(f"{path} holds no tensors.")

    with parsing(path):
        model = strip_wrappers(checkpoint.model)
        adapters = {name: strip_wrappers(adapter) for name, adapter in checkpoint.adapters.items()}
        if extract.has_lora(model.tensors):
            frozen, found = extract.separate_adapters(model)
            for name, tensors in found.items():
                saved = _saved_lora_settings(checkpoint.folder or path, name)
                adapters[name] = extract.as_adapter(tensors, frozen, saved)
            model = extract.unwrapped_base(frozen)
        for adapter in adapters.values():
            extract.check_pairs(adapter)
    return replace(checkpoint, model=model, adapters=adapters)


def named_for_saving(model: Model) -> Model:
    with parsing(Path(CONFIG_NAME)):
        return split_experts(restore_head_name(strip_owner(model)))


def checked(model: Model) -> Model:
    with parsing(Path(CONFIG_NAME)):
        return check_complete(settle_ties(named_for_saving(model)))


def replica_notes(checkpoint: Checkpoint) -> list[str]:
    differing = [
        name
        for name, (first, *others) in checkpoint.replicas.items()
        if not all(identical(first, other) for other in others)
    ]
    if not differing:
        return []
    return [f"Replicas differ between ranks for {some(differing, 2)}; the first rank's copy is used."]


def _saved_lora_settings(folder: Path, adapter: str) -> Config:
    """From where Trainer and verl put them."""
    own = folder if adapter == DEFAULT_ADAPTER else folder / adapter
    for path in (own / ADAPTER_CONFIG_NAME, folder / "lora_adapter" / ADAPTER_CONFIG_NAME):
        if path.is_file():
            return read_json(path)
    meta = read_json(path) if (path := folder / "lora_train_meta.json").is_file() else {}
    return {key: meta[key] for key in ("lora_alpha", "task_type") if meta.get(key)}

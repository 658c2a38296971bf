"""AWS Neuron checkpoints, as optimum-neuron 0.0.22 to 0.4.5 shards them."""

from collections.abc import Sequence
from pathlib import Path

from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError
from ...core.model import DEFAULT_ADAPTER, Checkpoint, Model
from ...core.tensors import LazyTensor
from ...formats.json_file import read_json
from ...formats.weight_files import ADAPTER_CONFIG_NAME
from ..hints import Hints
from ..steps import ARGUMENTS_NAME
from .assembly import assemble
from .config import repair_config
from .shards import Shards

SHARDS, ADAPTER_SHARDS, OLDEST_SHARDS = "shards", "adapter_shards", "tensor_parallel_shards"
ADAPTER_PREFIX = "adapter_"


def read(path: Path, hints: Hints) -> Checkpoint | None:
    if path.name == OLDEST_SHARDS or (path / OLDEST_SHARDS).is_dir():
        raise UnsupportedCheckpointError(
            f"{path} has the {OLDEST_SHARDS} layout of optimum-neuron 0.0.21 and earlier, which is not supported. "
            "Consolidate it with the version that wrote it."
        )
    if path.name == "model" and _is_shards(path.parent):
        path = path.parent
    if _is_shards(path / SHARDS):
        return _read_model(path / SHARDS, hints)
    if path.name != ADAPTER_SHARDS and _is_shards(path):
        return _read_model(path, hints)
    return _read_adapters(path.parent if path.name == ADAPTER_SHARDS else path, hints)


def _is_shards(folder: Path) -> bool:
    signs = ("mp_metadata_pp_rank_*", "model/dp_rank_*")
    is_begun = folder.name in (SHARDS, ADAPTER_SHARDS) and (folder / "checkpoint").is_file()
    return is_begun or any(next(folder.glob(sign), None) for sign in signs)


def _read_model(folder: Path, hints: Hints) -> Checkpoint:
    shards = Shards.open(folder, folder.parent)
    assembled = assemble(shards)
    model = repair_config(hints.model(assembled.tensors, folder.parent), shards)
    return Checkpoint("neuron", model, {}, shards.parallelism, assembled.replicas, folder.parent)


def _read_adapters(path: Path, hints: Hints) -> Checkpoint | None:
    # The current layout has adapter_<name>/ for each; the older has the default one at the top and <name>/.
    folders = [folder.parent for folder in (path / ADAPTER_SHARDS, *sorted(path.glob(f"*/{ADAPTER_SHARDS}")))]
    folders = [folder for folder in folders if _is_shards(folder / ADAPTER_SHARDS)]
    folders = [folder for folder in folders if folder == path or not (folder / ARGUMENTS_NAME).exists()]
    if not folders:
        return None
    for config in path.glob(f"{ADAPTER_PREFIX}*/{ADAPTER_CONFIG_NAME}"):
        if config.parent not in folders:
            raise DamagedCheckpointError(f"{config.parent / ADAPTER_SHARDS} is missing, so that adapter is lost.")

    is_current = any((folders[0] / ADAPTER_SHARDS).glob("mp_metadata_*.json"))
    top = path.parent if is_current and folders == [path] else path
    adapters: dict[str, Model] = {}
    replicas: dict[str, Sequence[LazyTensor]] = {}
    for folder in folders:
        name = DEFAULT_ADAPTER if folder == top else folder.name.removeprefix(ADAPTER_PREFIX if is_current else "")
        shards = Shards.open(folder / ADAPTER_SHARDS, top, adapter=name)
        assembled = assemble(shards)
        adapters[name] = Model(assembled.tensors, read_json(folder / ADAPTER_CONFIG_NAME))
        suffix = f" of adapter {name}" if len(folders) > 1 else ""
        replicas |= {tensor + suffix: copies for tensor, copies in assembled.replicas.items()}
    return Checkpoint("neuron", hints.model({}, top), adapters, shards.parallelism, replicas, top)

"""A shards/ folder: which ranks it must hold, whether it does, and the tensors of each."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import CheckpointError, DamagedCheckpointError, UnsupportedCheckpointError, parsing, some
from ...core.names import require_plain_names
from ...core.remote import is_remote
from ...core.tensors import LazyTensor
from ...formats.inert_pickle import Instance
from ...formats.json_file import read_json
from ...formats.torch_reader import describe, open_archive, tensor_record
from ..ranks import MAX_RANKS
from ..steps import ARGUMENTS_NAME
from .metadata import Stage, read_stage

RANK_FILE = re.compile(r"dp_rank_0+_tp_rank_(\d+)_pp_rank_(\d+)\.pt")
METADATA_FILE = re.compile(r"mp_metadata_pp_rank_(\d+)\.(json|pt)")
XSER_REFERENCE = "torch_xla.utils.serialization.TensorReference"


class Rank:
    """One rank file. Under xser it holds references, and each tensor is a file of its own."""

    def __init__(self, path: Path) -> None:
        self.path, self._archive = path, open_archive(path)
        self.values: dict[str, Any] = self._archive.root
        self._tensor_folder = path.with_name(f"{path.name}.tensors")
        self._opened: dict[str, LazyTensor] = {}
        if is_remote(path):
            list(self._tensor_folder.iterdir())  # now, or each of the threads that open its files would
        if not isinstance(self.values, dict):
            raise DamagedCheckpointError(f"{path} is not a state dict: {describe(self.values)}.")
        with parsing(path):
            require_plain_names(self.values)
        for name, value in self.values.items():
            if not (_is_reference(value) or tensor_record(value)):
                raise DamagedCheckpointError(f"{name} in {path} is not a tensor: {describe(value)}.")

    def tensor(self, name: str) -> LazyTensor:
        if name in self._opened:
            return self._opened.pop(name)
        if name not in self.values:
            raise DamagedCheckpointError(f"{self.path} lacks {name}.")
        if not _is_reference(value := self.values[name]):
            return self._archive.tensor(value, name)
        with parsing(self.path):
            archive = open_archive(self._tensor_folder / f"tensor_{value.attributes['tid']:d}.pt")
        return archive.tensor(archive.root, name)

    def open_ahead(self, name: str) -> None:
        self._opened[name] = self.tensor(name)


def _is_reference(value: Any) -> bool:
    return isinstance(value, Instance) and value.name == XSER_REFERENCE


@dataclass(frozen=True)
class Shards:
    folder: Path
    tp_size: int
    is_tp_size_recorded: bool
    stages: list[Stage]

    @staticmethod
    def open(folder: Path, checkpoint: Path, adapter: str | None = None) -> "Shards":
        if not (folder / "done").exists():
            raise DamagedCheckpointError(
                f"{folder} has no `done` marker, so its save did not finish. Wait for it, or use an earlier checkpoint."
            )
        names = [path.name for path in (folder / "model").iterdir()]
        if any("_ep_rank_" in name for name in names):
            raise UnsupportedCheckpointError(f"{folder} uses expert parallelism, which is not supported.")

        # The last rank leaves no gap when it is lost, so go by the highest that anything mentions.
        ranks = {(int(match[1]), int(match[2])) for name in names if (match := RANK_FILE.match(name))}
        metadata = {
            int(match[1]): path
            for path in sorted(folder.iterdir(), reverse=True)
            if (match := METADATA_FILE.fullmatch(path.name))
        }
        recorded_tp, recorded_pp = _recorded_sizes(checkpoint)
        pp_size = max(recorded_pp, 1, *(pp + 1 for _, pp in ranks), *(pp + 1 for pp in metadata))
        if absent := [pp for pp in range(min(pp_size, MAX_RANKS)) if pp not in metadata]:
            raise DamagedCheckpointError(
                f"{folder} lacks pipeline stage {some(absent)} of {pp_size}: there is no "
                f"mp_metadata_pp_rank_{absent[0]} file. Copy it from the node that saved it."
            )

        stages = [read_stage(metadata[pp], adapter) for pp in range(pp_size)]
        recorded_tp = max(stage.tp_size for stage in stages) or recorded_tp
        # A single rank saves no shards at all.
        tp_size = max(recorded_tp, 2 if pp_size == 1 and not recorded_tp else 1, *(tp + 1 for tp, _ in ranks))
        if tp_size * pp_size > MAX_RANKS or recorded_tp not in (0, tp_size):
            raise DamagedCheckpointError(f"The rank files in {folder} do not fit its recorded TP of {recorded_tp}.")
        shards = Shards(folder, tp_size, bool(recorded_tp), stages)
        if lost := [path.name for pp in range(pp_size) for path in shards.rank_paths(pp) if not path.exists()]:
            raise DamagedCheckpointError(
                f"{folder / 'model'} lacks {some(lost)} (TP {tp_size}, PP {pp_size}). "
                "Copy every node's rank files into it."
            )
        return shards

    @property
    def parallelism(self) -> dict[str, int]:
        return {"tp": self.tp_size, "pp": len(self.stages)}

    def rank_paths(self, pp: int) -> list[Path]:
        return [self.folder / "model" / f"dp_rank_00_tp_rank_{tp:02}_pp_rank_{pp:02}.pt" for tp in range(self.tp_size)]


def _recorded_sizes(checkpoint: Path) -> tuple[int, int]:
    """TP and PP as the trainer's own files have them, or 0. For the older layout, only its arguments do."""
    settings: dict[str, Any] = {}
    if (checkpoint / "trn_config.json").exists():
        settings = read_json(checkpoint / "trn_config.json")
    else:
        with suppress(CheckpointError, AttributeError):  # the weights do not depend on this file
            settings = open_archive(checkpoint / ARGUMENTS_NAME).root.attributes
    return int(settings.get("tensor_parallel_size") or 0), int(settings.get("pipeline_parallel_size") or 0)

"""A DeepSpeed tag folder: where it is, whether we can read its kind, and whether every rank is in it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, parsing, some
from ...core.files import inside
from ...formats.torch_reader import TorchArchive, open_archive
from ...formats.weight_files import weight_files_in
from ..ranks import require_ranks
from ..steps import LATEST, read_pointer

LATEST_UNIVERSAL = "latest_universal"
MODEL_FILE = re.compile(r"(?:zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<mp>\d+)_model_states\.pt")
OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<mp>\d+)_optim_states\.pt")

ADVICE = "Gather the weights in DeepSpeed itself, or convert them with the training framework's own script."
MOE = f"holds the expert partitions of DeepSpeed MoE, which are not supported. {ADVICE}"
PIPELINE = f"uses pipeline parallelism, which is not supported for DeepSpeed. {ADVICE}"
TENSOR_PARALLEL = f"uses tensor parallelism, which is not supported for DeepSpeed. {ADVICE}"
UNIVERSAL = "is a DeepSpeed universal checkpoint, which is not supported. Use the ZeRO checkpoint it was made from."
NVME = "keeps its weights in NVMe offload files, which are not supported. Use `save_16bit_model` in DeepSpeed."
REFUSED_FILES = {
    "*expert_*_model_states.pt": MOE,
    "expp_rank_*_optim_states.pt": MOE,
    "layer_*-model_*states.pt": PIPELINE,
    "zero/*/fp32.pt": UNIVERSAL,
    "offloaded_tensors": NVME,
}
EXPERT_KEYS = ("ds_autoep_layers", "autoep_layers", "ds_zero_partition_groups")


def find_tag(path: Path) -> Path | None:
    """The tag folder that `path` is, holds or lies in."""
    if not path.is_dir():
        return path.parent if _is_rank_file(path.name) else None
    if _is_tag(path):
        return path
    # People delete the tag folder and keep the gathered weights, with `latest` beside them.
    has_weights = weight_files_in(path) or weight_files_in(path, adapter=True)
    if pointer := next((path / name for name in (LATEST, LATEST_UNIVERSAL) if (path / name).is_file()), None):
        tag = inside(path, read_pointer(pointer))
        if _is_tag(tag):
            return tag
        if has_weights:
            return None
        others = f" Point at one of its other tags: {some(tag.name for tag in tags)}." if (tags := _tags(path)) else ""
        raise DamagedCheckpointError(f"{pointer} names {tag}, which is missing or holds no DeepSpeed files.{others}")
    tags = _tags(path)
    if len(tags) > 1 and not has_weights:
        raise OptionError(f"{path} has no `{LATEST}` file. Point at one of its tags: {some(tag.name for tag in tags)}.")
    return tags[0] if len(tags) == 1 else None


def _is_rank_file(name: str) -> bool:
    return bool(MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name))


def _is_tag(folder: Path) -> bool:
    return any(_is_rank_file(path.name) for path in folder.glob("*_states.pt"))


def _tags(folder: Path) -> list[Path]:
    return sorted({path.parent for path in folder.glob("[!.]*/*_states.pt") if _is_rank_file(path.name)})


@dataclass(frozen=True)
class Tag:
    folder: Path
    model: TorchArchive  # the first rank's, which alone describes the whole model
    model_files: dict[int, Path]
    optimizer_files: dict[int, Path]

    @staticmethod
    def open(folder: Path) -> "Tag":
        for pattern, reason in REFUSED_FILES.items():
            if any(folder.glob(pattern)):
                raise UnsupportedCheckpointError(f"{folder} {reason}")
        names = sorted(path.name for path in folder.iterdir())
        models, optimizers = (list(filter(None, map(kind.fullmatch, names))) for kind in (MODEL_FILE, OPTIMIZER_FILE))
        if not models:
            raise DamagedCheckpointError(
                f"{folder} lacks rank 0's *mp_rank_00_model_states.pt, which names the weights. "
                "Copy it from the node that saved it."
            )
        model = open_archive(folder / min(models, key=_rank)[0])
        with parsing(model.file.path):
            _require_whole_replicas(folder, model.root)
        return Tag(folder, model, _by_rank(folder, models), _by_rank(folder, optimizers))

    @property
    def has_partitioned_parameters(self) -> bool:
        """Stage 3, where every rank has a model file."""
        return self.model.file.path.name.startswith("zero_pp_rank_")

    def every_rank(self, files: dict[int, Path], count: int, advice: str = "") -> list[Path]:
        """The first `count` of `files`, which must all be there."""
        example = next(iter(files.values())).name if files else "*zero_pp_rank_0_mp_rank_00_optim_states.pt"
        name = re.sub(r"pp_rank_\d+", "pp_rank_{}", example)
        return require_ranks(self.folder, files, count, name, advice)


def refuse_experts(folder: Path, state: dict[str, Any]) -> None:
    if any(state.get(key) for key in EXPERT_KEYS):
        raise UnsupportedCheckpointError(f"{folder} {MOE}")


def _require_whole_replicas(folder: Path, state: dict[str, Any]) -> None:
    """The file names may not tell, as when only the first model rank's files were kept."""
    refuse_experts(folder, state)
    degrees = state.get("checkpoint_parallel_dimensions") or {}
    if state["module"] is None or degrees.get("pp_degree", 1) > 1:
        raise UnsupportedCheckpointError(f"{folder} {PIPELINE}")
    if max(degrees.get("tp_degree", 1), state.get("mp_world_size", 1)) > 1:
        raise UnsupportedCheckpointError(f"{folder} {TENSOR_PARALLEL}")


def _rank(match: re.Match[str]) -> int:
    return int(match["rank"] or 0)


def _by_rank(folder: Path, matches: Iterable[re.Match[str]]) -> dict[int, Path]:
    firsts: dict[int, re.Match[str]] = {}
    for match in matches:
        first = firsts.setdefault(_rank(match), match)
        if first["mp"] != match["mp"]:
            raise UnsupportedCheckpointError(f"{folder} {TENSOR_PARALLEL}")
        if first is not match:
            raise DamagedCheckpointError(
                f"{folder} mixes two saves: it has both {first[0]} and {match[0]}. Move the older files away."
            )
    return {rank: folder / match[0] for rank, match in firsts.items()}

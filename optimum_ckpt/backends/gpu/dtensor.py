"""A sharded state dict that each rank wrote with `torch.save`, as verl does, and accelerate without DCP."""

import re
from collections import defaultdict
from pathlib import Path

from ...core.errors import OptionError, some
from ...core.model import Checkpoint
from ...formats.json_file import read_json
from ..hints import Hints
from ..ranks import require_ranks
from .dtensor_assembly import Assembly

RANK_FILE = re.compile(
    r"(?P<stem>model_world_size_(?P<world>\d+)_rank_|pytorch_model_fsdp(?:_\d+)?_rank)(?P<rank>\d+)(?P<suffix>\.pt|\.bin)"
)
VERL_STEP = re.compile(r"global_step_(\d+)")
VERL_ACTOR, VERL_CRITIC, VERL_MODEL_FILES, VERL_SETTINGS = "actor", "critic", "huggingface", "fsdp_config.json"


def read(path: Path, hints: Hints) -> Checkpoint | None:
    folders = [path, path / VERL_ACTOR] if path.is_dir() else [path.parent] if RANK_FILE.fullmatch(path.name) else []
    if (folder := next(filter(_saves, folders), None)) is None:
        return None
    matches, notes = _chosen_save(folder, path)
    files = {int(match["rank"]): folder / match[0] for match in matches}
    name = f"{matches[0]['stem']}{{}}{matches[0]['suffix']}"

    # accelerate's names do not say how many ranks there were, so a lost last rank shows only in the meshes.
    assembly = Assembly(world=max(max(files) + 1, int(matches[0]["world"] or 0)))
    require_ranks(folder, files, assembly.world, name)
    for rank in range(len(files)):
        assembly.add_rank(files[rank])
        if assembly.world > len(files):
            require_ranks(folder, files, assembly.world, name)
    tensors = assembly.join(folder)

    if assembly.left_out:
        notes.append(f"Left out {some(assembly.left_out)}: not tensors.")
    if folder == path / VERL_ACTOR and (path / VERL_CRITIC).is_dir():
        notes.append(f"This is the {VERL_ACTOR}. For the {VERL_CRITIC}, point at {path / VERL_CRITIC}.")
    model = hints.model(tensors, folder / VERL_MODEL_FILES, folder).noting(*notes)
    step = VERL_STEP.fullmatch(folder.name) or VERL_STEP.fullmatch(folder.parent.name)
    parallelism = {"ranks": len(files)}
    return Checkpoint("dtensor", model, {}, parallelism, assembly.replicas, folder, int(step[1]) if step else None)


def _saves(folder: Path) -> dict[str, list[re.Match[str]]]:
    """The rank files in `folder`, by what their names begin with."""
    saves = defaultdict(list)
    for path in sorted(folder.glob("*_rank*")):
        if match := RANK_FILE.fullmatch(path.name):
            saves[match["stem"]].append(match)
    return saves


def _chosen_save(folder: Path, path: Path) -> tuple[list[re.Match[str]], list[str]]:
    """A folder can hold several models, or one step saved again by a run with another number of ranks."""
    saves = _saves(folder)
    if not path.is_dir() and (named := RANK_FILE.fullmatch(path.name)):
        return saves[named["stem"]], []
    if len(saves) == 1:
        return next(iter(saves.values())), []
    if (folder / VERL_SETTINGS).is_file():
        world = read_json(folder / VERL_SETTINGS).get("world_size")
        if matches := saves.get(f"model_world_size_{world}_rank_"):
            return matches, [f"Of the saves in {folder.name}, read the one of {world} ranks, as {VERL_SETTINGS} says."]
    firsts = some(matches[0][0] for matches in saves.values())
    raise OptionError(f"{folder} holds several sets of rank files. Point at a file of the one you want: {firsts}.")

"""Fits a plan to the folder that it will be written to: what may be replaced, and what must not."""

import json
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..core.errors import OutputError, some
from ..core.files import File, Storage, Stored
from ..core.remote import is_remote
from ..core.tensors import LazyTensor
from ..formats.manifest import MANIFEST_NAME
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME, WEIGHT_FORMATS
from .plan import Plan

ADAPTER_NAMES = {weights.adapter_name for weights in WEIGHT_FORMATS.values()}


@dataclass(frozen=True)
class Destination:
    folder: Path
    files: dict[str, LazyTensor]  # in the order of their commit
    stale: list[Path]  # in the order of their removal
    present: dict[str, LazyTensor]  # files of the plan that are there already
    backups: list[str]  # those of `files` that keep a user's config, and are no part of the model
    manifest: Mapping[str, Any] | None
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return [*([] if self.manifest is None else [MANIFEST_NAME]), *self.files]


def require_folder(folder: Path) -> None:
    for path in (folder, *([] if is_remote(folder) else folder.parents)):
        if path.is_file():
            raise OutputError(f"{path} is a file, but OUTPUT must be a folder.")
        if path.is_symlink() and not path.exists():
            raise OutputError(f"{path} is a link to {path.readlink()}, which does not exist. Create that folder first.")


def require_room(folder: Path, nbytes: int) -> None:
    if not is_remote(folder):
        usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
        if usage.total and nbytes > usage.free:
            raise OutputError(f"{folder} needs {nbytes:,} bytes, but its disk has {usage.free:,} free.")


def fit(
    plan: Plan, folder: Path, *, sources: Collection[File], overwrite: bool, is_half_committed: bool = False
) -> Destination:
    """Refuses now whatever would go wrong later. `sources` are the weight files that are being read."""
    stale = _stale_weights(plan, folder, sources)
    if taken := [path for path in (*(folder / name for name in plan.files), *stale) if path.is_dir()]:
        raise OutputError(f"{taken[0]} is a folder with the name of a model's file. Move it, or choose another OUTPUT.")

    is_own_debris = is_half_committed and not all((folder / name).exists() for name in plan.files)
    if stale and not overwrite and not is_own_debris:
        raise OutputError(
            f"{folder} already holds a model ({some((path.name for path in stale), 1)}). "
            "Pass --overwrite to replace it, or choose another OUTPUT."
        )

    files: dict[str, LazyTensor] = {}
    present: dict[str, LazyTensor] = {}
    backups, notes = [], []
    for name, content in plan.files.items():
        path = folder / name
        # A config beside the source's weights, or beside none, is the user's own and not an earlier output.
        is_config = path.name in (CONFIG_NAME, ADAPTER_CONFIG_NAME) and path.exists()
        is_users_config = is_config and (not (stale or is_half_committed) or _holds_any(folder, sources))
        if _is_copy_of(content, path) or (is_users_config and _means_the_same(content, path)):
            present[name] = Storage.of_file(path).as_bytes()
            continue
        if is_users_config:
            original = _spare_name(path)
            backups.append(str(original.relative_to(folder)))
            files[backups[-1]] = Storage.of_file(path).as_bytes()
            notes.append(f"The {path.name} that was there is kept as {original.name}.")
        files[name] = content
    # An earlier config must be gone before the new weights can load. Without one, the config can be the very last.
    last = [*plan.entry_points, *([] if (folder / CONFIG_NAME).exists() else [CONFIG_NAME])]
    files = dict(sorted(files.items(), key=lambda item: last.index(item[0]) if item[0] in last else -1))
    return Destination(folder, files, stale, present, backups, plan.manifest, notes)


def _stale_weights(plan: Plan, folder: Path, sources: Collection[File]) -> list[Path]:
    """Earlier weights, in either format, that a loader could take for the new ones."""
    stale, protected = [], {file.identity for file in sources}
    for entry_point in (folder / name for name in plan.entry_points):
        if plan.is_gguf:
            return [entry_point] if entry_point.exists() else []
        is_adapter = entry_point.name in ADAPTER_NAMES
        if not is_adapter and len(plan.entry_points) == 1 and (folder / ADAPTER_CONFIG_NAME).exists():
            raise OutputError(
                f"{folder} holds an adapter, which transformers would load in place of the model. "
                "Choose another OUTPUT."
            )
        for weights in WEIGHT_FORMATS.values():
            present = weights.files_in(entry_point.parent, adapter=is_adapter)
            if not any(path.is_file() and File.at(path).identity in protected for path in present):
                stale += present
            elif entry_point.name in (weights.name, weights.index_name, weights.adapter_name):
                raise OutputError(f"The weights in {entry_point.parent} are the source itself. Give another OUTPUT.")
    return stale


def _holds_any(folder: Path, files: Collection[File]) -> bool:
    return any(
        folder.resolve() in parent.resolve().parents or folder.resolve() == parent.resolve()
        for parent in {file.path.parent for file in files}
    )


def _is_copy_of(content: LazyTensor, path: Path) -> bool:
    return isinstance(content, Stored) and content.storage.file.path.resolve() == path.resolve()


def _means_the_same(content: LazyTensor, path: Path) -> bool:
    with suppress(OSError, ValueError):  # read as transformers reads it, so a config with a BOM is replaced
        return bool(json.loads(path.read_bytes().decode()) == json.loads(content.read().tobytes()))
    return False


def _spare_name(path: Path) -> Path:
    candidates = (path.with_suffix(f".original{number if number > 1 else ''}.json") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())

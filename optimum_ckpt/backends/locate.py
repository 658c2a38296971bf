"""Turns what the user typed, a path or a Hub id, into a local path."""

import os
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from ..core.errors import CheckpointNotFoundError
from ..core.remote import URL, is_remote, remote_path
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME, WEIGHT_FORMATS
from .side_files import GROUPS

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
DESCRIPTIONS = (CONFIG_NAME, ADAPTER_CONFIG_NAME, "*.py", *(pattern for group in GROUPS for pattern in group))


def as_path(place: str | os.PathLike[str]) -> Path:
    """Absolute, so that it has parents, but with its links kept, so that they are the parents the user sees."""
    text = str(place) if is_remote(place) else os.fspath(place)
    if url := URL.fullmatch(text):
        return as_path(url[2]) if url[1].lower() == "file" else remote_path(text)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib's raises for an unknown user)
    return path.resolve() if ".." in path.parts else path


def is_hub_id(place: str | os.PathLike[str]) -> bool:
    """A name whose first part exists here is a path, if perhaps a mistyped one."""
    return isinstance(place, str) and bool(HUB_ID.fullmatch(place)) and not os.path.lexists(place.partition("/")[0])


def locate(place: str | os.PathLike[str], *, weights: bool = True, revision: str | None = None) -> Path:
    if is_hub_id(place):
        return _download(str(place), weights, revision)
    path = as_path(place)
    try:
        if str(place) and path.exists():
            return path
    except OSError as error:
        raise CheckpointNotFoundError(f"Cannot read {place}: {error.strerror}.") from error
    raise CheckpointNotFoundError(f"{str(place) or 'The empty path'} does not exist.")


def locate_metadata(place: str | os.PathLike[str]) -> Path:
    """As `locate`, but a Hub model is read where it is. Offline, the cache may still have it."""
    if is_hub_id(place):
        with suppress(CheckpointNotFoundError):
            return locate(f"hf://{place}")
    return locate(place)


def _download(repository: str, weights: bool, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    # A repository may hold the same model several times over, so stop at the first format that is there.
    choices = [
        [each.name, f"{each.stem}-*{each.extension}", each.index_name, each.adapter_name]
        for each in WEIGHT_FORMATS.values()
    ]
    try:
        for patterns in choices if weights else [[]]:
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[*DESCRIPTIONS, *patterns]))
            if any(fnmatch(file.name, pattern) for file in folder.glob("*") for pattern in patterns):
                break
    except Exception as error:  # the client's errors share no base across its versions
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise CheckpointNotFoundError(
            f"{repository} does not exist here, and could not be fetched from the Hub: {reason}"
        ) from error
    return folder

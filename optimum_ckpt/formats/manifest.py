"""A release's manifest: the size and SHA-256 of each file, and a few facts about where it came from."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ..core.names import require_plain_names
from ..core.tensors import LazyTensor
from .json_file import json_bytes, read_json

MANIFEST_NAME = "manifest.json"
CARD_NAME = "README.md"
WRITER, VERSION = "optimum-ckpt", 1


@dataclass(frozen=True)
class Digest:
    bytes: int
    sha256: str


def digest_of(content: LazyTensor) -> Digest:
    sha256 = hashlib.sha256()
    for box in content.pieces():
        sha256.update(content.read(box).data)
    return Digest(content.nbytes, sha256.hexdigest())


def manifest_bytes(facts: Mapping[str, Any], digests: Mapping[str, Digest]) -> bytes:
    files = {name: asdict(digests[name]) for name in sorted(digests)}
    return json_bytes({"writer": WRITER, "version": VERSION, **facts, "files": files})


def is_release(manifest: Path) -> bool:
    """Whether that file is a manifest of ours. Other tools use the name too."""
    with suppress(DamagedCheckpointError):
        return bool(read_json(manifest).get("writer") == WRITER)
    return False


def read_digests(manifest: Path) -> dict[str, Digest]:
    content = read_json(manifest)
    if content.get("version") != VERSION:
        raise UnsupportedCheckpointError(f"{manifest} comes from a newer optimum-ckpt. Upgrade to read it.")
    with parsing(manifest):
        require_plain_names(content["files"])
        return {name: Digest(entry["bytes"], entry["sha256"]) for name, entry in content["files"].items()}

"""JSON files: configs, indexes and trainers' metadata."""

import json
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, parsing
from ..core.files import File

MAX_BYTES = 256 << 20


def read_json(path: Path) -> dict[str, Any]:
    file = File.at(path)
    if file.size > MAX_BYTES:
        raise DamagedCheckpointError(f"{path} is larger than the {MAX_BYTES >> 20} MiB allowed for a JSON file.")
    with parsing(path):
        content = json.loads(file.read(0, file.size))
    if not isinstance(content, dict):
        raise DamagedCheckpointError(f"{path} does not hold a JSON object.")
    return content


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()

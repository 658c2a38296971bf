"""JSON files: configs, indexes and trainers' metadata."""

import io
import json
from itertools import chain
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, parsing
from ..core.files import File

MAX_BYTES = 256 << 20
MAX_DEPTH = 64  # Python parses deeper nesting than it can then copy or write


def read_json(path: Path) -> dict[str, Any]:
    file = File.at(path)
    if file.size > MAX_BYTES:
        raise DamagedCheckpointError(f"{path} is larger than the {MAX_BYTES >> 20} MiB allowed for a JSON file.")
    with parsing(path):
        content = parse_json(file.read(0, file.size))
    if not isinstance(content, dict):
        raise DamagedCheckpointError(f"{path} does not hold a JSON object.")
    return content


def parse_json(data: bytes) -> Any:
    level: list[Any] = [[content := json.loads(data)]]
    for _ in range(MAX_DEPTH + 1):
        values = (value for each in level for value in (each.values() if type(each) is dict else each))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return content
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def json_bytes(content: Any) -> bytes:
    data = io.BytesIO()  # `dumps` would first list every token, which for a large index is tens of megabytes
    data.writelines(map(str.encode, chain(json.JSONEncoder(indent=2).iterencode(content), "\n")))
    return data.getvalue()

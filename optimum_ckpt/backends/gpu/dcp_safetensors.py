"""The sharded safetensors files of DCP's HuggingFaceStorageWriter. They record neither full shapes nor ranks."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from ...core import boxes
from ...core.boxes import Box
from ...core.errors import DamagedCheckpointError, parsing, some
from ...core.files import File, Stored
from ...core.model import Checkpoint, Model
from ...core.names import require_plain_names
from ...core.tensors import LazyTensor
from ...formats.safetensors_file import read_safetensors
from ..candidates import OPTIMIZER_STATE, Keys, Kind, choose
from ..hints import Hints
from ..ranks import natural_shape
from .packed_tiles import PackedTiles, TileCollector

SHARD = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
INNER_FOLDERS = ("sharded", "model")
UNCHECKED = "This format does not record how many ranks saved it, so only --config can show that none is missing."
# Rows are sharded and columns are not. So the rows of the first of each pair show a loss against the second's columns.
ROWS_AND_COLUMNS = (("norm.weight", "embed_tokens.weight"), ("ln_f.weight", "wte.weight"), ("lora_A", "lora_B"))


def read(path: Path, hints: Hints) -> Checkpoint | None:
    folders = [path.parent] if SHARD.fullmatch(path.name) else [path, *(path / name for name in INNER_FOLDERS)]
    if (inner := next(filter(_shards_in, folders), None)) is None:
        return None
    outer = inner.parent if inner.name in INNER_FOLDERS else inner
    shards = _shards_in(inner)
    ranks, suspect = _check_names(inner, shards)

    tiles = TileCollector()
    kinds: dict[Keys, Kind] = {}
    for shard in shards:
        for name, box, piece in _pieces_in(inner / shard[0]):
            kinds[name,] = Kind.ARRAY
            if not OPTIMIZER_STATE.search(name):
                tiles.add(name, box, piece)
    choice = choose(kinds, hints.weights, inner)
    advice = f"{suspect} may be missing. Copy every node's files into {inner}."
    tensors = {name: _assemble(name, tiles.take(key), advice) for name, (key,) in choice.keys.items()}

    model = hints.model(tensors, inner, outer).noting(*choice.notes)
    for name, rows in _known_rows(model):
        if tensors[name].shape[:1] < (rows,):
            raise DamagedCheckpointError(f"{name} has shape {list(tensors[name].shape)}, not {rows} rows. {advice}")
    model = model.noting(UNCHECKED) if model.config is None else model
    return Checkpoint("dcp-safetensors", model, parallelism={"ranks": ranks}, folder=outer)


def _shards_in(folder: Path) -> list[re.Match[str]]:
    return [match for path in sorted(folder.glob("shard-*")) if (match := SHARD.fullmatch(path.name))]


def _check_names(folder: Path, shards: list[re.Match[str]]) -> tuple[int, str]:
    """The number of ranks, and the file to suspect if a tensor proves incomplete."""
    if len(counts := {int(shard[3]) for shard in shards}) > 1:
        raise DamagedCheckpointError(f"{folder} mixes the shards of several saves. Keep those of one.")
    present = {(int(shard[1]), int(shard[2])) for shard in shards}
    numbers, parts = ({pair[axis] for pair in present} for axis in (0, 1))
    (count,), ranks = counts, max(numbers)

    def name(number: int, part: int) -> str:
        return f"shard-{number:05}-model-{part:05}-of-{count:05}.safetensors (rank {number - 1})"

    # A rank writes only the parts that it has pieces of, so a single gap proves nothing yet.
    lost = [name(number, 1) for number in range(1, ranks) if number not in numbers]
    lost += [name(1, part) for part in range(1, count + 1) if part not in parts]
    if lost:
        raise DamagedCheckpointError(f"{folder} lacks {some(lost)}. Copy every node's files into it.")
    gaps = ((number, part) for number in sorted(numbers) for part in sorted(parts) if (number, part) not in present)
    return ranks, name(*next(gaps, (ranks + 1, 1)))


def _pieces_in(path: Path) -> Iterator[tuple[str, Box, Stored]]:
    tensors, metadata = read_safetensors(File.at(path))
    with parsing(path):
        require_plain_names(tensors)
        places = json.loads(metadata["DCP_SHARDING_INFO"])
        for name, piece in tensors.items():
            yield name, boxes.box_at(natural_shape(places[name]["saved_offsets"]), piece.shape), cast(Stored, piece)


def _assemble(name: str, tiles: PackedTiles, advice: str) -> LazyTensor:
    places = [box for box, piece in tiles if piece.size] or [tiles[0][0]]
    try:
        return tiles.joined(tuple(max(span.stop for span in spans) for spans in zip(*places, strict=True)))
    except ValueError as error:
        raise DamagedCheckpointError(f"{name} cannot be assembled: {error}. {advice}") from error


def _known_rows(model: Model) -> Iterator[tuple[str, int]]:
    """A lost last rank leaves no hole, only shorter tensors. These are lengths that something else vouches for."""
    for name, tensor in model.tensors.items():
        for rows, columns in ROWS_AND_COLUMNS:
            if columns in name and len(tensor.shape) == 2 and (other := name.replace(columns, rows)) in model.tensors:
                yield other, tensor.shape[1]
        if name == "model.embed_tokens.weight" and type(size := model.setting("vocab_size")) is int:
            yield name, size

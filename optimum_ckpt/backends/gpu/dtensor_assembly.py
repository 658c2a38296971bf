"""Joins the state dicts of all ranks into whole tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.boxes import Shape
from ...core.compare import identical
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ...core.files import Stored
from ...core.tensors import LazyTensor, concat
from ...formats.torch_reader import describe, open_archive
from .dtensor_records import RankReader
from .packed_tiles import TileCollector

MAX_RANK_TILES = 1 << 18


@dataclass
class Assembly:
    """Only one rank's pickle is in memory at a time."""

    world: int = 1  # the fewest ranks that the files say the run had
    replicas: dict[str, Sequence[LazyTensor]] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)
    _layouts: dict[str, tuple[Shape, int]] = field(default_factory=dict)  # a shape, and the ranks that share it
    _tiles: TileCollector = field(default_factory=TileCollector)

    def add_rank(self, path: Path) -> None:
        archive = open_archive(path)
        if not isinstance(archive.root, dict):
            raise DamagedCheckpointError(f"{path} is not a state dict: {describe(archive.root)}.")
        reader, count = RankReader(archive), 0
        with parsing(path):
            for name, value in archive.root.items():
                if name.endswith("_flat_param"):
                    raise UnsupportedCheckpointError(
                        f"{path} was saved with LOCAL_STATE_DICT, which records neither the names nor the shapes of "
                        "the weights. Load it with FSDP and save it with SHARDED_STATE_DICT."
                    )
                if (share := reader.share(name, value)) is None:
                    self.left_out[name] = None
                    continue
                if (shape := self._layouts.setdefault(name, (share.shape, share.ranks))[0]) != share.shape:
                    raise DamagedCheckpointError(
                        f"{name} has shape {list(share.shape)} in {path}, but {list(shape)} on an earlier rank. "
                        "Are the files from one save?"
                    )
                if (count := count + len(share.tiles)) > MAX_RANK_TILES:  # a few bytes can repeat thousands
                    raise ValueError(f"it holds more than {MAX_RANK_TILES:,} pieces")
                self.world = max(self.world, share.world)
                for box, tensor in share.tiles:
                    self._tiles.add(name, box, tensor)

    def join(self, folder: Path) -> dict[str, LazyTensor]:
        tensors = {}
        for name, (shape, _) in self._layouts.items():
            tiles, copies = self._tiles.take(name).without_copies()
            try:
                tensors[name] = tiles.joined(shape)
                if copies:
                    self._add_copies(name, copies)
            except ValueError as error:
                raise DamagedCheckpointError(
                    f"The shards of {name} in {folder} do not fit together: {error}. "
                    "Is one rank's file a copy of another, or from another save?"
                ) from error
        return tensors

    def _add_copies(self, name: str, pairs: Sequence[tuple[Stored, Stored]]) -> None:
        shape, ranks = self._layouts[name]
        if len(shape) < 2 or ranks == self.world:
            self.replicas[name] = [
                concat([each.reshape((each.size,)) for each in side]) for side in zip(*pairs, strict=True)
            ]
            return
        # No placement says that these are replicas. Running statistics may differ between ranks, but matrices that do
        # are shards that were cut by hand, as experts often are.
        for first, copy in pairs:
            if not identical(first, copy):
                raise UnsupportedCheckpointError(
                    f"{name} differs between {first.storage.file.path} and {copy.storage.file.path.name}, "
                    "and nothing in them says how it is sharded."
                )

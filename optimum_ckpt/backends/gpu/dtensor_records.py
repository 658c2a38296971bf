"""What one rank's pickled DTensor, ShardedTensor or plain tensor says about the whole tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...core import boxes
from ...core.boxes import Box, Shape
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError
from ...core.files import Stored
from ...formats.inert_pickle import Global, Instance
from ...formats.torch_reader import TorchArchive, tensor_record
from ..ranks import natural_shape
from .packed_tiles import Tile
from .placements import Cut, local_layout

MAX_SPLIT_FACTOR = 4096


class Share(NamedTuple):
    """One rank's part of a tensor."""

    shape: Shape  # the whole tensor's
    tiles: Sequence[Tile]
    ranks: int = 1  # among which its layout divides or repeats it
    world: int = 1  # the fewest ranks that the run can have had


class RankReader:
    """Reads the values of one rank's state dict. They all refer to the same few meshes."""

    def __init__(self, archive: TorchArchive) -> None:
        self._archive = archive
        self._meshes: dict[Instance, Mesh] = {}

    def share(self, name: str, value: Any) -> Share | None:
        """None for a value that is no kind of tensor."""
        if not tensor_record(value):
            match value:
                case Instance("torch._tensor._rebuild_from_type_v2", (_, Global(kind), arguments, state)):
                    if kind.endswith(".DTensor"):
                        return self._dtensor(name, natural_shape(arguments[2]), Instance(kind, (), state).attributes)
                    if kind.endswith(".ShardedTensor"):
                        return self._sharded_tensor(name, *state[:3])
                case Instance(builder) if "._rebuild_" in builder:
                    pass
                case _:
                    return None
        tensor = self._archive.tensor(value, name)  # refuses other subclasses by name
        return Share(tensor.shape, [(boxes.whole(tensor.shape), tensor)])

    def _dtensor(self, name: str, shape: Shape, state: dict[str, Any]) -> Share:
        spec = state["_spec"].attributes
        if (mesh := self._meshes.get(spec["mesh"])) is None:
            mesh = self._meshes[spec["mesh"]] = self._mesh(spec["mesh"].attributes)
        if mesh.position is None:
            return Share(shape, [], mesh.ranks, mesh.world)

        local = self._archive.tensor(state["_local_tensor"], name)
        expected, places = local_layout(shape, self._cuts(name, len(shape), spec, mesh.shape, mesh.position))
        if local.shape != expected and (local.size or places):  # torch gives empty shards various shapes
            raise DamagedCheckpointError(
                f"{name} in {self._archive.file.path} has a shard of shape {list(local.shape)}, "
                f"but its placements call for {list(expected)} of {list(shape)}."
            )
        tiles = [(place, _window(local, box)) for place, box in places]
        if not math.prod(shape):
            tiles = [(boxes.whole(shape), local.storage.tensor(local.dtype, shape))]
        return Share(shape, tiles, mesh.ranks, mesh.world)

    def _mesh(self, state: dict[str, Any]) -> "Mesh":
        if "_layout" not in state:  # before torch 2.10
            shape = self._archive.tensor(state["mesh"], "a device mesh").shape
        elif "axes" in (layout := state["_layout"].attributes):
            shape = tuple(_product(axis.attributes["shape"]) for axis in layout["axes"])
        else:
            shape = tuple(map(_product, layout["shape"] if type(layout["shape"]) is tuple else [layout["shape"]]))
        shape, position = natural_shape(shape), state["_coordinate_on_dim"]
        if position is not None and not all(0 <= at < size for at, size in zip(position, shape, strict=True)):
            raise ValueError("a rank lies outside its mesh")
        members = state.get("_flatten_rank_map") or state.get("_flatten_mesh_list") or [0]
        return Mesh(shape, position, math.prod(shape), max(math.prod(shape), max(members) + 1))

    def _cuts(self, name: str, axes: int, spec: dict[str, Any], sizes: Shape, position: Shape) -> tuple[Cut, ...]:
        cuts, parts = [], 1
        for placement, size, at in zip(spec["placements"], sizes, position, strict=True):
            if (kind := placement.name.rpartition(".")[2]) in ("Shard", "_StridedShard"):
                state = placement.attributes
                cuts.append(Cut(range(axes)[state["dim"]], size, at, state.get("split_factor", 1)))
                if not 0 < (parts := parts * int(cuts[-1].split_factor)) <= MAX_SPLIT_FACTOR:
                    raise ValueError(f"the split factors of {name} are not between 1 and {MAX_SPLIT_FACTOR}")
            elif kind != "Replicate":
                raise self._unsupported(name, f"the placement {kind}")
        orders = (list(entry.args[1]) for entry in spec.get("shard_order") or ())
        if parts == 1 and any(order != sorted(order) for order in orders):
            raise self._unsupported(name, "a shard_order of its own")
        return tuple(cuts)

    def _sharded_tensor(self, name: str, shards: list[Instance], metadata: Instance, group: Instance) -> Share:
        tiles = []
        for shard in shards:
            state = shard.attributes
            local = self._archive.tensor(state["tensor"], name)
            tiles.append(
                (boxes.box_at(natural_shape(state["metadata"].attributes["shard_offsets"]), local.shape), local)
            )
        sizes = group.attributes
        shape = natural_shape(metadata.attributes["size"])
        return Share(shape, tiles, int(sizes["local_world_size"]), int(sizes["global_world_size"]))

    def _unsupported(self, name: str, what: str) -> UnsupportedCheckpointError:
        return UnsupportedCheckpointError(
            f"{name} in {self._archive.file.path} has {what}, which is not supported. "
            "Redistribute it to Shard or Replicate before saving."
        )


class Mesh(NamedTuple):
    shape: Shape
    position: Shape | None  # None on a rank that is not part of it
    ranks: int
    world: int


def _product(sizes: Any) -> int:
    """The size of a mesh dimension, which is a tuple of sizes where several were flattened into it."""
    return math.prod(natural_shape(sizes if type(sizes) is tuple else [sizes]))


def _window(tensor: Stored, box: Box) -> Stored:
    if (shape := boxes.shape_of(box)) == tensor.shape:
        return tensor
    return replace(tensor, shape=shape, offset=tensor.offset + boxes.flat_span(box, tensor.strides).start)

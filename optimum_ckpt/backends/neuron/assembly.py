"""Joins the ranks of every stage into Hugging Face tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.compare import identical
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.remote import for_each
from ...core.tensors import LazyTensor
from .layouts import Layout, Partition
from .shards import Rank, Shards

HEAD = re.compile(r"(^|\.)(lm_head|embed_out)(\.base_layer)?\.weight$")
EMBEDDING = re.compile(r"\.(embed_tokens|embed_in)(\.base_layer)?\.weight$")
STILL_FUSED = re.compile(r"\.(weight|bias)_(q|k|v|qkv)$")


@dataclass
class Assembly:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    replicas: dict[str, Sequence[LazyTensor]] = field(default_factory=dict)

    def add(self, name: str, ranks: Sequence[Rank], partition: Partition | None, layouts: dict[str, Layout]) -> None:
        shards = [rank.tensor(name) for rank in ranks]
        for rank, shard in zip(ranks, shards, strict=True):
            if (shard.shape, shard.dtype) != (shards[0].shape, shards[0].dtype):
                raise DamagedCheckpointError(f"{name} has another shape or dtype in {rank.path} than in rank 0.")
        try:
            restored = _by_layout(name, shards, layouts) or [(name, [partition.join(shards)] if partition else shards)]
        except (ValueError, IndexError) as error:
            raise DamagedCheckpointError(f"The shards of {name} do not fit their metadata: {error}.") from error
        for original, replicas in restored:
            if STILL_FUSED.search(original):
                raise DamagedCheckpointError(f"The metadata does not say how the heads of {original} are ordered.")
            self.tensors.setdefault(original, replicas[0])
            self.replicas[original] = [*self.replicas.get(original, ()), *replicas]


def assemble(shards: Shards) -> Assembly:
    assembly = Assembly()
    owned: set[str] = set()
    seen: dict[str, None] = {}
    for pp, stage in enumerate(shards.stages):
        ranks = for_each(Rank, shards.rank_paths(pp), near=shards.folder)
        layouts = {module: layout for layout in stage.layouts for module in layout.modules}
        held = dict.fromkeys(name for rank in ranks for name in rank.values)
        seen |= held
        # The current layout saves every layer in every stage, as junk where the stage does not own it. The older
        # layout is the reverse: its metadata lists the whole model, and its rank files hold only their own stage.
        if not stage.is_older and (absent := sorted(stage.required - held.keys())):
            raise DamagedCheckpointError(f"{ranks[0].path} lacks {some(absent)}, which its metadata lists.")
        needed = [(rank, name) for name in held if name in stage.partitions for rank in ranks]
        for_each(lambda pair: pair[0].open_ahead(pair[1]), needed, near=shards.folder)
        for name in held:
            if name in stage.partitions:
                assembly.add(name, ranks, stage.partitions[name], layouts)
            elif stage.is_older or len(shards.stages) == 1:
                assembly.add(name, ranks, _unlisted_partition(name, ranks, stage.partitions), layouts)
            else:
                continue
            owned.add(name)

    required = {name for stage in shards.stages for name in stage.required}
    if lost := sorted((required | seen.keys()) - owned - assembly.tensors.keys()):
        raise DamagedCheckpointError(f"No stage in {shards.folder} holds {some(lost)}. Is a pipeline stage missing?")
    return assembly


def _by_layout(
    name: str, shards: Sequence[LazyTensor], layouts: dict[str, Layout]
) -> list[tuple[str, Sequence[LazyTensor]]]:
    for dot in re.finditer(r"\.", name):
        module, tail = name[: dot.start()], name[dot.end() :]
        if module in layouts:
            return list(layouts[module].restore(module, tail, shards))
    return []


def _unlisted_partition(name: str, ranks: Sequence[Rank], listed: dict[str, Partition | None]) -> Partition | None:
    """The metadata lists parameters once each, so it leaves out a tied head and any buffers."""
    if HEAD.search(name) and (embedding := next(filter(EMBEDDING.search, listed), None)):
        return listed[embedding]
    if ".layers." in name and name.endswith(".weight"):
        raise DamagedCheckpointError(f"No stage's metadata lists {name}. Is a pipeline stage missing?")
    first, *others = (rank.tensor(name) for rank in ranks)
    if not all(identical(first, other) for other in others):
        raise UnsupportedCheckpointError(f"{name} differs between ranks, and no metadata says how it is sharded.")
    return None

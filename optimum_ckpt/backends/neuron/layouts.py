"""How a tensor is spread over tensor-parallel ranks, as index arithmetic.

Layouts go by the tail of a name, so one statement serves a weight, its bias and its LoRA matrices.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.errors import UnsupportedCheckpointError
from ...core.tensors import LazyTensor, concat

# A tensor comes out as its name and its replicas. The first replica is the one that is written.
Restored = Iterator[tuple[str, Sequence[LazyTensor]]]

SHARED_INPUT = "lora_A.weight"  # of a column-parallel module: whole on every rank, and common to the fused linears
BY_OUTPUT = r"((?:base_layer\.|lora_B\.)?(?:weight|bias))"  # what has a row for each output
BY_INPUT = ("weight", "base_layer.weight", "lora_A.weight")  # what has a column for each input


@dataclass(frozen=True)
class Partition:
    axis: int
    stride: int = 1

    def join(self, shards: Sequence[LazyTensor]) -> LazyTensor:
        """Rank r holds blocks r, r + TP, ... of the stride x TP blocks."""
        blocks = (
            [shard.chunk(self.stride, self.axis) for shard in shards] if self.stride != 1 else [[s] for s in shards]
        )
        return concat([block for row in zip(*blocks, strict=True) for block in row], self.axis)


@dataclass(frozen=True)
class Fused:
    """Several linears in one module. Each rank holds its share of the first, then of the second, and so on."""

    stored: str
    linears: Sequence[str]
    sizes: Sequence[int]

    @property
    def modules(self) -> Sequence[str]:
        return [self.stored]

    def restore(self, module: str, tail: str, shards: Sequence[LazyTensor]) -> Restored:
        if tail == SHARED_INPUT:
            yield from ((f"{linear}.{tail}", shards) for linear in self.linears)
        elif re.fullmatch(BY_OUTPUT, tail):
            parts = _unfuse(shards, [size // len(shards) for size in self.sizes])
            yield from ((f"{linear}.{tail}", [part]) for linear, part in zip(self.linears, parts, strict=True))
        else:
            raise _unknown(module, tail)


@dataclass(frozen=True)
class GroupedQuery:
    """Attention with too few KV heads to go round: they are copied, and the query heads reordered to follow them."""

    stored: str
    projections: dict[str, str]  # by "q", "k" and "v"
    output: str
    heads: int
    kv_heads: int
    copies: int

    @property
    def modules(self) -> Sequence[str]:
        return [self.stored, self.output]

    def restore(self, module: str, tail: str, shards: Sequence[LazyTensor]) -> Restored:
        groups = self.kv_heads * self.copies
        if groups % len(shards) or self.kv_heads % (groups // len(shards)) or self.heads % groups:
            raise UnsupportedCheckpointError(
                f"{module} spreads {self.heads} heads and {self.copies} copies of {self.kv_heads} KV heads over "
                f"{len(shards)} ranks, which has no defined order. Is a rank missing?"
            )
        if module == self.output:
            if tail in BY_INPUT:
                yield f"{module}.{tail}", [self._in_head_order(concat(shards, axis=1), axis=1)]
        elif tail == SHARED_INPUT:
            yield from ((f"{projection}.{tail}", shards) for projection in self.projections.values())
        elif match := re.fullmatch(rf"{BY_OUTPUT}_(q|k|v|qkv)", tail):
            tail, roles = match.groups()
            shares = [self.heads if role == "q" else groups for role in roles]
            parts = _unfuse(shards, [shards[0].shape[0] * share // sum(shares) for share in shares])
            for role, part in zip(roles, parts, strict=True):
                replicas = [self._in_head_order(part, axis=0)] if role == "q" else part.chunk(self.copies)
                yield f"{self.projections[role]}.{tail}", replicas
        else:
            raise _unknown(module, tail)

    def _in_head_order(self, tensor: LazyTensor, axis: int) -> LazyTensor:
        """Query heads are stored by copy and then by KV head. The model has them by KV head and then by copy."""
        groups = tensor.chunk(self.kv_heads * self.copies, axis)
        return concat([group for head in range(self.kv_heads) for group in groups[head :: self.kv_heads]], axis)


Layout = Fused | GroupedQuery


def _unfuse(shards: Sequence[LazyTensor], sizes: Sequence[int]) -> list[LazyTensor]:
    return [concat(pieces) for pieces in zip(*(shard.split(sizes) for shard in shards), strict=True)]


def _unknown(module: str, tail: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{module}.{tail} is part of a fused module in a way that is not supported.")

"""Runs a check over many files or pieces of tensors, in parallel and with progress."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from ..core import boxes
from ..core.boxes import Box
from ..core.model import Tensors
from ..execution.run import Progress
from ..execution.threads import mapped

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Reader:
    workers: int
    progress: Progress | None

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], sizes: Sequence[int]) -> list[Result]:
        results, total = [], sum(sizes)
        with mapped(function, items, self.workers) as stream:
            for result, done in zip(stream, accumulate(sizes), strict=True):
                results.append(result)
                if self.progress:
                    self.progress(done, total)
        return results

    def map_pieces(self, function: Callable[[str, Box], Result], tensors: Tensors) -> dict[str, list[Result]]:
        """The results for each tensor's pieces, in order."""
        pieces = [(name, box) for name, tensor in tensors.items() for box in tensor.pieces()]
        sizes = [boxes.volume(box) * tensors[name].dtype.itemsize for name, box in pieces]
        results: dict[str, list[Result]] = {name: [] for name in tensors}
        for (name, _), result in zip(pieces, self.map(lambda piece: function(*piece), pieces, sizes), strict=True):
            results[name].append(result)
        return results

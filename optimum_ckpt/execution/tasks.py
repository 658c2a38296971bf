"""The unit of work, one output file, and the executor that does them here."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from ..core.tensors import LazyTensor
from .staging.base import Receipt, Staging
from .threads import Advance, side_by_side


@dataclass(frozen=True)
class Task:
    name: str
    content: LazyTensor
    is_hashed: bool
    fingerprint: str | None  # under which to record the finished file, if that is worth it

    def run(self, staging: Staging, workers: int, advance: Advance = lambda _: None) -> Receipt:
        """It can be run again, also while an earlier attempt is still going."""
        token, sha256 = uuid.uuid4().hex, hashlib.sha256()

        def on_block(block: np.ndarray) -> None:
            if self.is_hashed:
                sha256.update(block.data)
            advance(block.size)

        details = staging.write(token, self.name, self.content, workers, on_block)
        receipt = Receipt(token, details, sha256.hexdigest() if self.is_hashed else None)
        if self.fingerprint:
            staging.record(self.fingerprint, receipt)
        return receipt


class Executor(Protocol):
    def run(self, tasks: Sequence[Task], staging: Staging, advance: Advance) -> list[Receipt]: ...


@dataclass(frozen=True)
class Threads:
    workers: int
    is_local: bool

    def run(self, tasks: Sequence[Task], staging: Staging, advance: Advance) -> list[Receipt]:
        # One core hashes a file, more slowly than a disk takes it. So hashed shards are written side by side.
        shards = sum(task.is_hashed and task.fingerprint is not None for task in tasks)
        lanes = min(shards, -(-self.workers // 2))
        if lanes < 2 or not self.is_local:
            return [task.run(staging, self.workers, advance) for task in tasks]
        return side_by_side([partial(task.run, staging, -(-self.workers // lanes)) for task in tasks], lanes, advance)

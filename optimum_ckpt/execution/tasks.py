"""The unit of work, one output file, and the executor that does them here."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.tensors import LazyTensor
from .staging.base import Receipt, Staging

Advance = Callable[[int], None]  # receives the bytes done since its last call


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

    def run(self, tasks: Sequence[Task], staging: Staging, advance: Advance) -> list[Receipt]:
        return [task.run(staging, self.workers, advance) for task in tasks]

"""What every kind of staging offers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...core.errors import OutputError
from ...core.tensors import LazyTensor
from ..blocks import OnBlock

STAGING_NAME = ".optimum-ckpt-partial"
LOCK_NAME = "lock"
COMMITTING_NAME = "committing"
RECEIPT_SUFFIX = ".receipt"


@dataclass(frozen=True)
class Receipt:
    """A file that is wholly staged."""

    token: str  # its random name in the staging area
    details: Any  # whatever else its commit needs, as JSON
    sha256: str | None


@dataclass(frozen=True)
class Staging(ABC):
    """It is picklable, so that other machines can write to it."""

    output: Path
    area: Path

    @abstractmethod
    def write(self, token: str, name: str, content: LazyTensor, workers: int, on_block: OnBlock) -> Any:
        """Stages the file that will be called `name`, and returns its receipt's details."""

    @abstractmethod
    def holds(self, receipt: Receipt) -> bool:
        """Whether a file that an earlier run staged is still there."""

    @abstractmethod
    def keep_only(self, tokens: Collection[str]) -> None:
        """Discards every other staged file, whole or not."""

    @abstractmethod
    def commit(self, receipts: Mapping[str, Receipt], stale: Sequence[Path]) -> None:
        """Removes the `stale` files, then puts the staged ones in place, each in the order given."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Writes a small record into the area."""

    def record(self, fingerprint: str, receipt: Receipt) -> None:
        self.put(fingerprint + RECEIPT_SUFFIX, json.dumps(asdict(receipt)).encode())

    def recall(self, fingerprint: str) -> Receipt | None:
        """The file with this content that a killed run finished, if there is one."""
        with suppress(OSError, ValueError, TypeError):
            receipt = Receipt(**json.loads((self.area / (fingerprint + RECEIPT_SUFFIX)).read_bytes()))
            return receipt if receipt.token.isalnum() and self.holds(receipt) else None
        return None

    @property
    def was_killed_while_committing(self) -> bool:
        return (self.area / COMMITTING_NAME).exists()


def in_use(output: object, advice: str = "Wait for it") -> OutputError:
    return OutputError(f"Another run is writing {output}. {advice}, or choose another OUTPUT.")

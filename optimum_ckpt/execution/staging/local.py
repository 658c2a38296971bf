"""Staging in a hidden folder on the output's own disk.

A new output is a folder renamed, in one step. An existing folder holds other files too, so files move in one by one.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...core.tensors import LazyTensor
from ..blocks import OnBlock
from ..disk import flush_folders, write_to_disk
from .base import COMMITTING_NAME, LOCK_NAME, STAGING_NAME, Receipt, Staging, in_use

FILE_SUFFIX = ".part"
NEW_NAME = "new"  # the folder that becomes a new output


@dataclass(frozen=True)
class FolderStaging(Staging):
    def write(self, token: str, name: str, content: LazyTensor, workers: int, on_block: OnBlock) -> None:
        write_to_disk(content, self._path(token), workers, on_block)

    def holds(self, receipt: Receipt) -> bool:
        return self._path(receipt.token).is_file()

    def keep_only(self, tokens: Collection[str]) -> None:
        shutil.rmtree(self.area / NEW_NAME, ignore_errors=True)
        for path in self.area.glob(f"*{FILE_SUFFIX}"):
            if path.stem not in tokens:
                path.unlink()

    def commit(self, receipts: Mapping[str, Receipt], stale: Sequence[Path]) -> None:
        target = self.output if self.output.exists() else self.area / NEW_NAME
        folders = {target, *((target / name).parent for name in receipts)}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        self.put(COMMITTING_NAME, b"")
        for path in stale:  # they go with the area: deleting takes time by the gigabyte, and nothing loads meanwhile
            path.rename(self._path(uuid.uuid4().hex))
        flush_folders(*{path.parent for path in stale})
        for name, receipt in receipts.items():
            self._path(receipt.token).replace(target / name)
        flush_folders(*folders)
        if target != self.output:
            target.rename(self.output)
            flush_folders(self.output.parent)

    def put(self, name: str, data: bytes) -> None:
        (self.area / name).write_bytes(data)

    def _path(self, token: str) -> Path:
        return self.area / (token + FILE_SUFFIX)


@contextmanager
def claim_folder(output: Path) -> Iterator[Staging]:
    beside = output.parent / f".{output.name[:100]}{STAGING_NAME}"
    area = output / STAGING_NAME if output.exists() else beside
    with ExitStack() as stack:
        if area != beside and beside.exists():  # its run has yet to end, or was killed right after its commit
            stack.enter_context(_locked(beside, output))
        stack.enter_context(_locked(area, output))
        if area == beside and output.exists():
            raise in_use(output)
        yield FolderStaging(output, area)


@contextmanager
def _locked(area: Path, output: Path) -> Iterator[None]:
    new_parents = [parent for parent in area.parents if not parent.exists()]
    area.mkdir(parents=True, exist_ok=True)
    if area.is_symlink():  # a checkpoint could bring one, to have files elsewhere removed
        area.unlink()
        area.mkdir()
    lock = os.open(area / LOCK_NAME, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(output) from None
        except OSError:  # some network file systems have no locks
            pass
        if not os.fstat(lock).st_nlink:  # its holder has just finished, and removed it
            raise in_use(output)
        try:
            yield
        finally:
            shutil.rmtree(area, ignore_errors=True)
    finally:
        os.close(lock)
        for folder in (area, *new_parents):  # NFS keeps a trace of the lock until it is closed
            with suppress(OSError):
                folder.rmdir()

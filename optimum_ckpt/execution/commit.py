"""Makes an output appear whole or not at all.

Files are written to a hidden staging folder. A new output is that folder renamed, in one step. An existing folder
holds other files too, so the staged ones move in one by one: the old entry points go first and the new ones come
last, so that whatever a kill leaves between the two does not load.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.errors import OutputError

STAGING_NAME = ".optimum-ckpt-partial"


@contextmanager
def staging_for(output: Path) -> Iterator[Path]:
    """An empty folder on the output's file system, which no other run can use and which is removed afterwards."""
    area = output / STAGING_NAME if output.exists() else output.with_name(f".{output.name[:100]}{STAGING_NAME}")
    new_parents = [parent for parent in area.parents if not parent.exists()]
    area.mkdir(parents=True, exist_ok=True)
    with (area / "lock").open("w") as lock:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"Another run is writing {output}. Wait for it, or choose another OUTPUT.") from None
        try:
            shutil.rmtree(area / "files", ignore_errors=True)  # left by a run that was killed
            (area / "files").mkdir()
            yield area / "files"
        finally:
            shutil.rmtree(area, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):  # it holds the output
                    parent.rmdir()


def commit(staging: Path, output: Path, names: Sequence[str], stale: Sequence[Path]) -> None:
    """Removes the `stale` files, then moves in the staged `names`, each in the order given."""
    folders = {Path(name).parent for name in names}
    if not output.exists():
        _flush(*(staging / folder for folder in folders))
        staging.rename(output)
        _flush(output.parent)
        return
    for folder in folders:
        (output / folder).mkdir(parents=True, exist_ok=True)
    for path in stale:
        path.unlink()
    _flush(*{path.parent for path in stale})
    for name in names:
        (staging / name).replace(output / name)
    _flush(output, *(output / folder for folder in folders))


def _flush(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # not every file system can flush a folder
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

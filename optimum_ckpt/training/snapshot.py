"""Holds on to checkpoints while they are converted, since the Trainer may delete them at any save."""

import os
import re
import shutil
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

from ..formats.manifest import MANIFEST_NAME, is_release

# The Trainer does not count such a folder as a checkpoint, nor push it to the Hub.
PREFIX = "_optimum-ckpt-"
OWN_PREFIX = f"{PREFIX}{uuid.uuid4().hex[:8]}-"
# Without these, a rotated checkpoint frees most of its space at once. DeepSpeed's optimizer files hold the weights.
NOT_WEIGHTS = re.compile(r"optim|optimizer(_\d+|\.pt|\.bin)|rng_state.*")


class Snapshot:
    """A scratch folder in `run`, with a run of its own inside whose files are links."""

    def __init__(self, run: Path) -> None:
        run.mkdir(parents=True, exist_ok=True)
        self._areas = [TemporaryDirectory(prefix=OWN_PREFIX, dir=run, ignore_cleanup_errors=True)]
        self.scratch = Path(self._areas[0].name)
        self.survives_rotation = _has_hard_links(self.scratch)
        if not self.survives_rotation:  # bucket mounts, which may lack symbolic links too
            self._areas.append(TemporaryDirectory(prefix=OWN_PREFIX, ignore_cleanup_errors=True))
        self.original, self.run = run, Path(self._areas[-1].name, "source", run.name)
        self.run.mkdir(parents=True)

    def add(self, checkpoint: Path) -> Path:
        link = os.link if self.survives_rotation else os.symlink
        for folder, inner, files in os.walk(checkpoint, onerror=_raise, followlinks=True):
            copy = self.run / Path(folder).relative_to(checkpoint.parent)
            copy.mkdir()
            inner[:] = [name for name in inner if _is_needed(Path(folder, name))]
            for name in files:
                if not NOT_WEIGHTS.fullmatch(name):
                    link(Path(folder, name), copy / name)
        return self.run / checkpoint.name

    def modified(self) -> dict[Path, int]:
        """When each file was last written. It changes when the Trainer saves the same step again."""
        return {path: path.stat().st_mtime_ns for path in self.run.rglob("*") if path.is_file()}

    def in_original_terms(self, message: str) -> str:
        return message.replace(str(self.run), str(self.original))

    def drop_links(self) -> None:
        shutil.rmtree(self.run, ignore_errors=True)

    def remove(self) -> None:
        for area in self._areas:
            area.cleanup()


def remove_abandoned(run: Path) -> None:
    """Those of a process that was killed. Their links would keep rotated checkpoints on the disk."""
    for path in run.glob(f"{PREFIX}*"):
        if not path.name.startswith(OWN_PREFIX):
            shutil.rmtree(path, ignore_errors=True)


def _has_hard_links(folder: Path) -> bool:
    (folder / "probe").touch()
    try:
        os.link(folder / "probe", folder / "link")
    except OSError:
        return False
    return True


def _is_needed(folder: Path) -> bool:
    return not NOT_WEIGHTS.fullmatch(folder.name) and not is_release(folder / MANIFEST_NAME)


def _raise(error: OSError) -> None:
    raise error

"""Carries out a plan."""

from collections.abc import Callable

import numpy as np

from ..core.errors import OutputError
from ..core.files import files_of
from .commit import commit, staging_for
from .destination import Destination
from .threads import uninterrupted
from .writer import Writer

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def run(destination: Destination, workers: int, progress: Progress | None) -> None:
    folder, files = destination.folder, destination.files
    done, total = 0, sum(content.nbytes for content in files.values())

    def advance(block: np.ndarray) -> None:
        nonlocal done
        done += block.size
        if progress:
            progress(done, total)

    try:
        with staging_for(folder) as staging:
            writer = Writer(workers)
            for name, content in files.items():
                writer.write(content, staging / name, advance)
            for file in files_of(files.values()):
                file.require_unchanged()
            uninterrupted(lambda: commit(staging, folder, list(files), destination.stale))
    except OSError as error:
        raise OutputError(f"Cannot write {folder}: {error.strerror}. The source is unchanged.") from error

"""Carries out a plan."""

import hashlib
from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.errors import OutputError
from ..core.files import files_of
from ..core.tensors import Constant
from ..formats.manifest import MANIFEST_NAME, Digest, digest_of, manifest_bytes
from .commit import commit, staging_for
from .destination import Destination
from .threads import uninterrupted
from .writer import Writer

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def run(destination: Destination, workers: int, progress: Progress | None) -> None:
    folder, files = destination.folder, destination.files
    done, total = 0, sum(content.nbytes for content in files.values())
    hashes = {name: hashlib.sha256() for name in files if destination.manifest is not None}

    def advance(name: str, block: np.ndarray) -> None:
        nonlocal done
        done += block.size
        if name in hashes:
            hashes[name].update(block.data)
        if progress:
            progress(done, total)

    try:
        with staging_for(folder) as staging:
            writer = Writer(workers)
            for name, content in files.items():
                writer.write(content, staging / name, partial(advance, name))
            if destination.manifest is not None:
                digests = {name: digest_of(content) for name, content in destination.present.items()}
                digests |= {name: Digest(files[name].nbytes, hashes[name].hexdigest()) for name in files}
                manifest = Constant.of_bytes(manifest_bytes(destination.manifest, digests))
                writer.write(manifest, staging / MANIFEST_NAME, lambda _: None)
            for file in files_of(files.values()):
                file.require_unchanged()
            uninterrupted(lambda: commit(staging, folder, destination.names, destination.stale))
    except OSError as error:
        raise OutputError(f"Cannot write {folder}: {error.strerror}. The source is unchanged.") from error

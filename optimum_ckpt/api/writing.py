"""The last step of every conversion, and its result."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import OutputError
from ..core.files import files_of
from ..core.model import Checkpoint
from ..core.remote import is_remote
from ..execution.run import run
from ..execution.tasks import Executor, Threads
from ..execution.threads import default_workers
from .options import Options
from .rendering import Rendering


@dataclass(frozen=True)
class Conversion:
    """What a call found and wrote. It can be passed wherever the output's path can."""

    source: Path
    source_format: str
    parallelism: dict[str, int]
    output: Path
    adapters: list[str]  # the adapters that were written; empty for a full model
    scheme: str | None
    dtype: str | None
    tensors: int
    bytes: int
    files: list[str]
    notes: list[str]
    seconds: float
    dry_run: bool

    def __fspath__(self) -> str:
        return str(self.output)

    __str__ = __fspath__


def require_apart(rendering: Rendering, source: Path, checkpoint: Checkpoint) -> None:
    """For outputs whose config describes other weights than the checkpoint's. A GGUF file carries its own."""
    is_single_file = len(rendering.plan.files) == 1 and rendering.plan.is_gguf
    if not is_single_file and rendering.folder.resolve() in (source.resolve(), (checkpoint.folder or source).resolve()):
        raise OutputError(f"This output cannot share {rendering.folder} with its source. Give another OUTPUT.")


def _executor(options: Options, is_remote: bool) -> Executor:
    if not options.uses_ray:
        return Threads(options.workers or default_workers(is_remote=is_remote), is_local=not is_remote)
    from ..execution.ray_executor import RayExecutor

    return RayExecutor(options.ray_address, options.workers)


def write(rendering: Rendering, source: Path, checkpoint: Checkpoint, options: Options, started: float) -> Conversion:
    model, adapters = rendering.contents.model, rendering.contents.adapters
    read = [checkpoint.model, *checkpoint.adapters.values(), model]
    sources = files_of(tensor for each in read for tensor in each.tensors.values())
    executor = None if options.dry_run else _executor(options, is_remote(source) or is_remote(rendering.folder))
    destination = run(
        rendering.plan,
        rendering.folder,
        executor,
        sources=sources,
        overwrite=options.overwrite,
        progress=options.progress,
    )

    written = [each for each in (model, *adapters.values()) if each.tensors]
    return Conversion(
        source=source,
        source_format=checkpoint.format,
        parallelism=dict(checkpoint.parallelism),
        output=rendering.folder / rendering.plan.entry_points[0] if rendering.plan.is_gguf else rendering.folder,
        adapters=list(adapters),
        scheme=rendering.scheme,
        dtype=written[0].dtype.name if written[0].dtype else None,
        tensors=sum(len(each.tensors) for each in written),
        bytes=sum(content.nbytes for content in destination.files.values()),
        files=sorted(destination.names),
        notes=[*dict.fromkeys(note for each in (model, *adapters.values()) for note in each.notes), *destination.notes],
        seconds=round(time.perf_counter() - started, 3),
        dry_run=options.dry_run,
    )

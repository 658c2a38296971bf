"""Carries out a plan."""

from collections.abc import Callable, Collection
from pathlib import Path

from ..core.errors import OutputError
from ..core.files import File, files_of
from ..core.remote import forget_listings
from ..core.tensors import Constant
from ..formats.manifest import MANIFEST_NAME, Digest, digest_of, manifest_bytes
from ..formats.weight_files import WEIGHT_FORMATS
from .destination import Destination, fit, require_folder, require_room
from .plan import Plan
from .staging import claim
from .staging.base import Receipt, Staging
from .tasks import Executor, Task
from .threads import uninterrupted

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def run(
    plan: Plan,
    folder: Path,
    executor: Executor | None,
    *,
    sources: Collection[File],
    overwrite: bool,
    progress: Progress | None,
) -> Destination:
    """Writes `plan` into `folder`. Without an executor, it only finds out whether it could."""
    try:
        require_folder(folder)
        if executor is None:
            destination = fit(plan, folder, sources=sources, overwrite=overwrite)
            require_room(folder, sum(content.nbytes for content in destination.files.values()))
            return destination
        with claim(folder) as staging:  # first, so that what `fit` sees stays true
            is_half_committed = staging.was_killed_while_committing
            destination = fit(plan, folder, sources=sources, overwrite=overwrite, is_half_committed=is_half_committed)
            receipts = _stage(destination, staging, executor, progress)
            _require_unchanged(files_of(destination.files.values()))
            uninterrupted(
                lambda: staging.commit({name: receipts[name] for name in destination.names}, destination.stale)
            )
            return destination
    except OSError as error:
        raise OutputError(f"Cannot write {folder}: {error.strerror}. The source is unchanged.") from error


def _stage(
    destination: Destination, staging: Staging, executor: Executor, progress: Progress | None
) -> dict[str, Receipt]:
    tasks = _tasks(destination)
    recalled = {task.name: staging.recall(task.fingerprint) for task in tasks if task.fingerprint}
    receipts = {name: receipt for name, receipt in recalled.items() if receipt}
    staging.keep_only({receipt.token for receipt in receipts.values()})
    if receipts:
        destination.notes.append(
            f"Resumed a killed run, which had finished {len(receipts)} of the {len(recalled)} shards."
        )

    tasks = [task for task in tasks if task.name not in receipts]
    done, total = 0, sum(task.content.nbytes for task in tasks)
    require_room(destination.folder, total)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    receipts |= zip((task.name for task in tasks), executor.run(tasks, staging, advance), strict=True)
    if destination.manifest is not None:
        digests = {name: digest_of(content) for name, content in destination.present.items()}
        for name in destination.files.keys() - destination.backups:
            digests[name] = Digest(destination.files[name].nbytes, str(receipts[name].sha256))
        manifest = Constant.of_bytes(manifest_bytes(destination.manifest, digests))
        receipts[MANIFEST_NAME] = Task(MANIFEST_NAME, manifest, False, None).run(staging, workers=1)
    return receipts


def _tasks(destination: Destination) -> list[Task]:
    """Only shards are worth resuming from: once a lone weights file is finished, so is the run."""
    is_hashed, tasks = destination.manifest is not None, []
    for name, content in destination.files.items():
        mark = None
        if any(weights.is_shard(name) for weights in WEIGHT_FORMATS.values()):
            from .fingerprint import fingerprint

            mark = fingerprint(name, is_hashed, content)
        tasks.append(Task(name, content, is_hashed, mark))
    return tasks


def _require_unchanged(files: Collection[File]) -> None:
    forget_listings(file.path for file in files)
    for file in files:
        file.require_unchanged()

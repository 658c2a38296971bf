"""Runs exports on a background thread, one at a time."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..api.export import Release, export
from ..core.errors import CheckpointError, OutputError
from .log import announce, logger
from .placement import Placement, move_into_checkpoint
from .snapshot import Snapshot


@dataclass
class Job:
    step: int
    snapshot: Snapshot
    options: dict[str, Any]
    modified: dict[Path, int]
    is_superseded: bool = False
    future: Future[Release | None] = field(init=False)


class Exporter:
    """Its methods belong to the training thread. A failure is logged when it happens, and kept for later."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.releases: dict[int, Release] = {}
        self.failures: dict[int, CheckpointError] = {}
        self._jobs: list[Job] = []
        self._notes: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "optimum-ckpt-export")

    def submit(self, step: int, fill: Callable[[Snapshot], None], options: dict[str, Any]) -> None:
        """`fill` puts what is to be exported into a snapshot."""
        # The Trainer often saves its last step twice: for the step, and then for the epoch.
        for job in self._jobs:
            job.is_superseded |= job.step == step
        self.failures.pop(step, None)
        snapshot = None
        try:
            fill(snapshot := Snapshot(self.placement.run))
            job = Job(step, snapshot, options, snapshot.modified())
        except Exception as error:
            self._fail(step, error, snapshot)
            if snapshot:
                snapshot.remove()
            return
        job.future = self._thread.submit(self._convert, job)
        self._jobs.append(job)
        if self.placement.is_rotated and not snapshot.survives_rotation:
            self._note(f"{self.placement.run} has no hard links, so training waits for each export.")
            self.collect(wait=True)

    def collect(self, *, wait: bool = False) -> None:
        """Puts the finished exports in place."""
        while self._jobs and (wait or self._jobs[0].future.done()):
            release, job = self._outcome(self._jobs[0]), self._jobs.pop(0)
            if release and (owner := self.placement.owner(job.step)) and self._is_wanted(job):
                try:
                    destination = self.placement.destination(job.step)
                    if not release.dry_run:
                        move_into_checkpoint(self._target(job), destination, owner, job.options["overwrite"])
                    self._succeed(job, release)
                except (OSError, CheckpointError) as error:
                    self._fail(job.step, error, job.snapshot)
            job.snapshot.remove()

    def _outcome(self, job: Job) -> Release | None:
        if (error := job.future.exception()) is None:
            return job.future.result()
        if not job.is_superseded:
            self.failures[job.step] = self._explain(job.step, error, job.snapshot)
        return None

    def _convert(self, job: Job) -> Release | None:
        def progress(done: int, total: int) -> None:
            if not self._is_wanted(job):
                raise CancelledError
            if report := job.options.get("progress"):
                report(done, total)

        try:
            if not self._is_wanted(job):
                return None
            options: dict[str, Any] = job.options | {"progress": progress}
            release = export(job.snapshot.run, self._target(job), **options)
            if not self.placement.owner(job.step):
                self._succeed(job, release)
            return release
        except CancelledError:
            return None
        except Exception as error:
            if not job.is_superseded and job.snapshot.modified() == job.modified:
                logger.error(self._explain(job.step, error, job.snapshot))
            raise
        finally:
            job.snapshot.drop_links()

    def _is_wanted(self, job: Job) -> bool:
        owner = self.placement.owner(job.step)
        return not job.is_superseded and (owner is None or owner.exists())

    def _target(self, job: Job) -> Path:
        destination = self.placement.destination(job.step)
        return job.snapshot.scratch / "output" / destination.name if self.placement.owner(job.step) else destination

    def _succeed(self, job: Job, release: Release) -> None:
        output = self.placement.destination(job.step) / release.output.relative_to(self._target(job))
        source = Path(job.snapshot.in_original_terms(str(release.source)))
        notes = [job.snapshot.in_original_terms(note) for note in release.notes]
        self.releases[job.step] = replace(release, source=source, output=output, notes=notes)
        announce(f"{'Would export' if release.dry_run else 'Exported'} step {release.step} to {output}.")
        for note in notes:
            self._note(note)

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.add(note)
            announce(note)

    def _fail(self, step: int, error: Exception, snapshot: Snapshot | None) -> None:
        self.failures[step] = self._explain(step, error, snapshot)
        logger.error(self.failures[step])

    @staticmethod
    def _explain(step: int, error: BaseException, snapshot: Snapshot | None) -> CheckpointError:
        reason = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}."
        if isinstance(error, RuntimeError) and "interpreter shutdown" in reason:
            reason = "the process ended first. Run `optimum-cli ckpt export` on it."
        message = f"Step {step} was not exported: {snapshot.in_original_terms(reason) if snapshot else reason}"
        explained = type(error)(message) if isinstance(error, CheckpointError) else OutputError(message)
        explained.__cause__ = error
        return explained

"""Runs a plan's files as Ray tasks. Ray does the scheduling, and retries a task whose worker dies."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..core.errors import CheckpointError, OptionError, OutputError
from ..core.files import File, files_of
from ..core.remote import forget_listings
from .staging.base import LOCK_NAME, Receipt, Staging
from .tasks import Task
from .threads import Advance

THREADS_PER_TASK = 2


@dataclass(frozen=True)
class RayExecutor:
    address: str | None
    workers: int | None

    def run(self, tasks: Sequence[Task], staging: Staging, advance: Advance) -> list[Receipt]:
        with _connected(self.address) as ray:
            try:
                _require_visible(ray, files_of(task.content for task in tasks), staging)
                return self._run(ray, tasks, staging, advance)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), CheckpointError | OSError):
                    raise cause from error
                raise OutputError(f"Ray could not write {staging.output}: {_last_line(cause or error)}") from error

    def _run(self, ray: Any, tasks: Sequence[Task], staging: Staging, advance: Advance) -> list[Receipt]:
        write = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_write)
        references = {write.remote(task, staging, self.workers or THREADS_PER_TASK): task for task in tasks}
        pending = list(references)
        try:
            while pending:
                (finished,), pending = ray.wait(pending)
                ray.get(finished)
                advance(references[finished].content.nbytes)
        finally:
            for reference in pending:
                ray.cancel(reference)
            if pending:  # they must not write into the staging area after it is cleared
                ray.wait(pending, num_returns=len(pending), timeout=30)
        return ray.get(list(references))


def _write(task: Task, staging: Staging, workers: int) -> Receipt:
    return task.run(staging, workers)


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    if address is None:
        # A cluster of our own listens on loopback only, and sends no usage statistics.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise OptionError("--executor ray needs the `ray` extra of optimum-ckpt.") from error
    if ray.is_initialized():
        yield ray
        return
    try:
        local = {"include_dashboard": False} if address is None else {}
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, ValueError, RuntimeError) as error:
        raise OptionError(f"Cannot reach Ray at {address or 'a local cluster'}: {_last_line(error)}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _require_visible(ray: Any, files: Collection[File], staging: Staging) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    look, shared = ray.remote(num_cpus=0)(_first_unseen), ray.put(files)
    answers = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)).remote(
            shared, staging
        )
        for node in nodes
    ]
    for node, unseen in zip(nodes, ray.get(answers), strict=True):
        if unseen:
            raise OptionError(
                f"The Ray node {node['NodeManagerAddress']} cannot see {unseen}. "
                "Put SOURCE and OUTPUT on a shared file system or in object storage."
            )


def _first_unseen(files: Collection[File], staging: Staging) -> str | None:
    forget_listings([staging.area])
    for path, size in ((staging.area / LOCK_NAME, None), *((file.path, file.size) for file in files)):
        try:
            if size not in (None, File.at(path).size) or not path.exists():
                return str(path)
        except (CheckpointError, OSError):
            return str(staging.output if size is None else path)
    return None


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]

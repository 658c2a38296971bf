"""The thread pool. Reads, writes and kernels all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

import numpy as np

from ..core.pooled import cache_sharing

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]  # receives the bytes done since its last call

MOST_DEFAULT_WORKERS = 8  # more would add memory, and wait for the GIL or the disk
REMOTE_WORKERS = 4  # each holds two parts; with more, quantizing would pass 300 MB
CGROUP = Path("/sys/fs/cgroup")
CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # a container's: v2, v1


def default_workers(*, is_remote: bool = False) -> int:
    """One per usable core, and one more to run while another waits for the disk. Requests need no core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or no quota
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return REMOTE_WORKERS if is_remote else min(cores + 1, MOST_DEFAULT_WORKERS)


def in_flight(workers: int) -> int:
    """The most items that `mapped` holds at once, counting the result in the caller's hands."""
    return workers + 2


@contextmanager
def mapped(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Iterator[Result]]:
    """The results of `function` in order, computed a little ahead. No call outlives the `with` block."""

    def results() -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == in_flight(workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    # Once glibc has freed a block this large, it reuses smaller ones instead of taking fresh pages for each.
    np.empty(24 << 20, np.uint8)
    pool = ThreadPoolExecutor(workers, "optimum-ckpt", initializer=cache_sharing())
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side(jobs: Sequence[Callable[[Advance], Result]], lanes: int, advance: Advance) -> list[Result]:
    """Runs `lanes` jobs at a time. Their progress reaches `advance` on this thread, and an error stops them all."""
    news: SimpleQueue[int | Future[Result]] = SimpleQueue()
    stopped = Event()

    def report(nbytes: int) -> None:
        if stopped.is_set():
            raise CancelledError
        news.put(nbytes)

    pool = ThreadPoolExecutor(lanes, "optimum-ckpt-lane")
    try:
        futures = [pool.submit(job, report) for job in jobs]
        for future in futures:
            future.add_done_callback(news.put)
        for _ in futures:
            while isinstance(item := news.get(), int):
                advance(item)
            item.result()
        return [future.result() for future in futures]
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def uninterrupted(function: Callable[[], None]) -> None:
    """Runs `function` to its end despite Ctrl-C, which Python delivers to the main thread only."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()

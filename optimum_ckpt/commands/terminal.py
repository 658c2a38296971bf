"""Printing. Results go to stdout; progress and errors go to stderr."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TextIO

LOG_INTERVAL_SECONDS = 10


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name in a checkpoint cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(line: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_json(result: Any) -> None:
    print(json.dumps(asdict(result), indent=2, default=str))


def format_bytes(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def format_layout(parallelism: Mapping[str, int]) -> str:
    return ", ".join(f"{name.upper() if len(name) == 2 else name} {size}" for name, size in parallelism.items())


@contextmanager
def progress_display(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """A bar on a terminal, and an occasional line in a log."""
    if quiet:
        yield None
    elif sys.stderr.isatty():
        with _bar() as update:
            yield update
    else:
        yield _log_lines()


@contextmanager
def _bar() -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(None), progress.DownloadColumn(), progress.TransferSpeedColumn()
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True, expand=True
    )
    task = bar.add_task("", total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that a download's own bar has the terminal first

    try:
        yield update
    finally:
        bar.stop()


def _log_lines() -> Callable[[int, int], None]:
    started = last = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= LOG_INTERVAL_SECONDS:
            last, rate = now, done / (now - started)
            amounts = f"{format_bytes(done)} of {format_bytes(total)}"
            say(f"{amounts}, {format_bytes(rate)}/s, {(total - done) / rate:.0f} s left", sys.stderr)

    return update

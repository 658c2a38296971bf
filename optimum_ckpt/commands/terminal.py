"""Printing. Results go to stdout; progress and errors go to stderr."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

LOG_INTERVAL_SECONDS = 10
BAR_WIDTH = 40
UNWRAPPED_WIDTH = 10_000


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name in a checkpoint cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(line: str, stream: TextIO | None = None) -> None:
    _print(printable(line), stream or sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_json(result: Any) -> None:
    from ..core.remote import RemotePath

    def plain(value: object) -> object:
        return str(value) if isinstance(value, Path | RemotePath) else vars(value)

    print(json.dumps(result, indent=2, default=plain))


@dataclass(frozen=True)
class Bar:
    """A table cell that is filled so far."""

    fraction: float


def print_table(rows: Sequence[Sequence[str | Bar]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    # In a pipe nothing is wrapped, so that each row can be found with grep.
    console = Console(width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH)
    columns = [Column(Text(printable(name)), overflow="fold") for name in header or [""] * len(rows[0])]
    table = Table(*columns, show_header=bool(header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(
                ProgressBar(1, cell.fraction, min(BAR_WIDTH, console.width // 4), finished_style="bar.complete")
                if isinstance(cell, Bar)
                else Text(printable(cell))
                for cell in row
            )
        )
    with console.capture() as captured:
        console.print(table)
    _print("\n".join(line.rstrip() for line in captured.get().splitlines()), sys.stdout)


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
            last, rate = now, max(done, 1) / (now - started)
            amounts = f"{format_bytes(done)} of {format_bytes(total)}"
            say(f"{amounts}, {format_bytes(rate)}/s, {(total - done) / rate:.0f} s left", sys.stderr)

    return update

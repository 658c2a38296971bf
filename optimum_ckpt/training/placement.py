"""Where a save's export goes, so that the Trainer keeps the checkpoints that it would keep anyway.

The Trainer counts every `checkpoint-*` folder against its limit, and orders them by modification time.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..api.options import Options, Place
from ..backends.locate import as_path
from ..core.errors import OptionError, OutputError
from ..formats.manifest import MANIFEST_NAME, is_release

CHECKPOINT = "checkpoint-"
STEP = "{step}"


@dataclass(frozen=True)
class Placement:
    run: Path
    pattern: Path  # it may contain STEP
    is_rotated: bool

    @staticmethod
    def choose(args: Any, output: Place | None, options: Options, only_at_end: bool) -> "Placement":
        run, is_rotated = as_path(args.output_dir).resolve(), (args.save_total_limit or 0) > 0
        own, word = CHECKPOINT + STEP, "quantized" if options.scheme else "exported"
        if output is not None:
            pattern = as_path(output).resolve()
        elif only_at_end:
            pattern = run / word
        elif is_rotated:
            pattern = run / own / word / ("adapter" if options.merge_lora is False else "")
        else:
            pattern = run / f"{own}-{word}"

        top, *rest = pattern.relative_to(run).parts if run in pattern.parents else ("",)
        if top == own and (not rest or only_at_end):
            raise OptionError(f"{pattern} belongs to the Trainer. Give another `output`.")
        if top == own and len(rest) == 1 and options.merge_lora is False:
            raise OptionError(f"On resuming, the Trainer would load the adapter in {pattern}. Give another `output`.")
        if top != own and top.startswith(CHECKPOINT) and is_rotated:
            raise OptionError(f"The Trainer would count {run / top} against save_total_limit. Give another `output`.")
        return Placement(run, pattern, is_rotated)

    def checkpoint(self, step: int) -> Path:
        return self.run / f"{CHECKPOINT}{step}"

    def destination(self, step: int) -> Path:
        return as_path(str(self.pattern).replace(STEP, str(step)))

    def owner(self, step: int) -> Path | None:
        """The checkpoint, if the export goes inside it."""
        return self.checkpoint(step) if self.checkpoint(step) in self.destination(step).parents else None


def move_into_checkpoint(staged: Path, destination: Path, checkpoint: Path, overwrite: bool) -> None:
    """Only for the training thread: beside a rotation, it could leave a folder half deleted or looking new."""
    before = checkpoint.stat()
    if destination.exists() and not overwrite:
        raise OutputError(f"{destination} already exists, and `overwrite` is off.")
    try:
        if is_release(destination / MANIFEST_NAME):
            destination.rename(staged.with_name("replaced"))
        destination.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(destination)
    finally:
        os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))

"""The last step of every conversion, and its result."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.files import files_of
from ..core.model import Checkpoint, Model
from ..execution.destination import fit
from ..execution.plan import Plan, plan_adapter, plan_model
from ..execution.run import run
from .opening import replica_notes
from .options import Options


@dataclass(frozen=True)
class Conversion:
    """What a call found and wrote. It can be passed wherever the output's path can."""

    source: Path
    source_format: str
    parallelism: dict[str, int]
    output: Path
    adapters: list[str]  # the adapters that were written; empty for a plain model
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


@dataclass(frozen=True)
class Job:
    source: Path
    checkpoint: Checkpoint
    options: Options
    started: float

    def write(self, model: Model, adapters: Mapping[str, Model], output: Path, scheme: str | None = None) -> Conversion:
        options, weights = self.options, self.options.weight_format
        plan = plan_model(model, weights, options.max_shard_bytes) if model.tensors else Plan(model.files)
        for name, adapter in adapters.items():
            plan |= plan_adapter(adapter, name, weights)

        read = [self.checkpoint.model, *self.checkpoint.adapters.values(), model]
        sources = files_of(tensor for each in read for tensor in each.tensors.values())
        destination = fit(plan, output, sources=sources, overwrite=options.overwrite)
        notes = [*model.notes, *(note for adapter in adapters.values() for note in adapter.notes)]
        notes += replica_notes(self.checkpoint) + _missing_notes(model) + destination.notes
        if not options.dry_run:
            run(destination, options.worker_count, options.progress)

        written = [each for each in (model, *adapters.values()) if each.tensors]
        return Conversion(
            source=self.source,
            source_format=self.checkpoint.format,
            parallelism=dict(self.checkpoint.parallelism),
            output=output,
            adapters=list(adapters),
            scheme=scheme,
            dtype=written[0].dtype.name if written[0].dtype else None,
            tensors=sum(len(each.tensors) for each in written),
            bytes=sum(content.nbytes for content in destination.files.values()),
            files=sorted(destination.files),
            notes=notes,
            seconds=round(time.perf_counter() - self.started, 3),
            dry_run=options.dry_run,
        )


def _missing_notes(model: Model) -> list[str]:
    if not model.tensors:
        return []
    if model.config is None:
        return ["No config.json was found, so the output will not load yet. --config PATH_OR_ID supplies one."]
    if model.setting("vocab_size") and not any("token" in name or "vocab" in name for name in model.files):
        return ["No tokenizer was found. --config PATH_OR_ID supplies one."]
    return []

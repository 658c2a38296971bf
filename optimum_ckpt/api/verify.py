"""`verify`: reads every byte of a model, and says whether it can be trusted."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..backends.locate import locate
from ..core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, parsing
from ..core.model import Checkpoint, Model, Tensors
from ..core.remote import is_remote
from ..execution.threads import default_workers
from ..formats.manifest import MANIFEST_NAME, is_release
from ..formats.weight_files import CONFIG_NAME, is_gguf_name, weight_files_in
from ..quantization.dequantize import dequantized
from ..quantization.gguf import from_gguf
from ..transforms.ties import head_and_embedding
from ..verification import integrity
from ..verification.distance import Comparison, LayerError, compare
from ..verification.families import is_ordinary
from ..verification.loader import transformers_problems
from ..verification.reading import Reader
from .guard import guarded
from .merging import contents_of
from .opening import checked, describe_checkpoint, open_checkpoint, replica_notes
from .options import Options, Place


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    tolerance: Any = None
    with_transformers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance is not None and not (type(self.tolerance) in (int, float) and self.tolerance >= 0):
            raise OptionError(f"--tolerance must be a number from zero up, not {self.tolerance!r}.")


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # passed, failed or skipped
    details: list[str]


@dataclass
class Verification:
    model: Path
    against: Path | None
    ok: bool = True
    checks: list[Check] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def problems(self) -> list[str]:
        return [detail for check in self.checks if check.status == "failed" for detail in check.details]

    def record(self, name: str, problems: list[str]) -> None:
        self.checks.append(Check(name, "failed" if problems else "passed", problems))
        self.ok = self.ok and not problems

    def skip(self, name: str, reason: str) -> None:
        self.checks.append(Check(name, "skipped", [reason]))

    def __bool__(self) -> bool:
        return self.ok


@guarded
def verify(model: Place, against: Place | None = None, **options: Any) -> Verification:
    """Checks a model in any format, and with `against`, its distance from its source. Faults are in the result.

    assert verify("model-fp8", against="run/checkpoint-500").ok
    """
    started, parsed = time.perf_counter(), VerifyOptions.parse(options)
    path = locate(model)
    reader = Reader(parsed.workers or default_workers(is_remote=is_remote(path)), parsed.progress)
    result = Verification(path, None if against is None else locate(against))

    if is_release(path / MANIFEST_NAME):
        problems, result.notes = integrity.manifest_findings(path / MANIFEST_NAME, reader)
        result.record("manifest", problems)
    try:
        checkpoint = _read_gguf(path) or describe_checkpoint(path, parsed)
        whole = checkpoint.model if checkpoint.adapters or checkpoint.format == "gguf" else checked(checkpoint.model)
    except DamagedCheckpointError as error:
        result.record("coverage", [str(error)])
    else:
        result.record("coverage", [])
        _check_contents(result, checkpoint, whole, parsed, reader)
    result.seconds = round(time.perf_counter() - started, 3)
    return result


def _check_contents(
    result: Verification, checkpoint: Checkpoint, model: Model, options: VerifyOptions, reader: Reader
) -> None:
    stored = {**checkpoint.model.tensors, **_adapter_tensors(checkpoint)}
    replicas = [replica for copies in checkpoint.replicas.values() for replica in copies]
    if storages := integrity.checksummed([*stored.values(), *replicas]):
        result.record("checksums", integrity.crc_problems(storages, stored, reader))
    else:
        result.skip("checksums", "The format records none.")
    result.notes += [*model.notes, *replica_notes(checkpoint)]

    try:
        model = _dense(model)
    except UnsupportedCheckpointError as error:
        if result.against:
            raise
        result.record("finite values", integrity.non_finite_problems(stored, reader))
        result.skip("model class", str(error))
        return
    comparison = _compare(checkpoint, model, result.against, options, reader) if result.against else None
    values = {**model.tensors, **_adapter_tensors(checkpoint)}
    unseen = {name: tensor for name, tensor in values.items() if not (comparison and name in comparison.finite)}
    result.record("finite values", integrity.non_finite_problems(unseen, reader))
    _check_class(result, checkpoint, model, options)
    if comparison:
        result.layers = comparison.layers
        result.record("against the source", comparison.problems)


def _check_class(result: Verification, checkpoint: Checkpoint, model: Model, options: VerifyOptions) -> None:
    if checkpoint.adapters or not model.is_transformers:
        result.skip("model class", "It is an adapter." if checkpoint.adapters else "There is no transformers config.")
    elif not options.with_transformers and is_ordinary(model):
        result.checks.append(Check("model class", "passed", ["By our table; --with-transformers asks its loader."]))
    elif (problems := transformers_problems(model)) is None:
        result.skip("model class", "The installed transformers has no class for it, and its own code is never run.")
    else:
        result.record("model class", problems)


def _compare(checkpoint: Checkpoint, model: Model, against: Path, options: VerifyOptions, reader: Reader) -> Comparison:
    source = _read_gguf(against) or open_checkpoint(against, options)
    if checkpoint.adapters:
        return compare(_adapter_tensors(checkpoint), _adapter_tensors(source), options.tolerance, reader)
    other = _dense(contents_of(source, options, merge_by_default=True).model)
    return compare(_with_head(model, other), _with_head(other, model), options.tolerance, reader)


def _read_gguf(path: Path) -> Checkpoint | None:
    """A .gguf file, or a folder whose only model is one."""
    files = [file for file in (path, *path.glob("*")) if is_gguf_name(file.name) and file.is_file()]
    if not files or weight_files_in(path):
        return None
    if len(files) > 1:
        raise OptionError(f"{path} holds several GGUF files. Name one, such as {files[0].name}.")
    return Checkpoint("gguf", from_gguf(files[0]))


def _dense(model: Model) -> Model:
    with parsing(Path(CONFIG_NAME)):
        return dequantized(model) if model.is_packed else model


def _adapter_tensors(checkpoint: Checkpoint) -> Tensors:
    """Under their own names if there is one adapter, so that it can be compared with a renamed copy."""
    is_alone = len(checkpoint.adapters) == 1
    return {
        name if is_alone else f"{adapter}/{name}": tensor
        for adapter, model in checkpoint.adapters.items()
        for name, tensor in model.tensors.items()
    }


def _with_head(model: Model, other: Model) -> Tensors:
    """A tied head that only the `other` side spells out is the same model."""
    pair = head_and_embedding(model)
    if pair and pair[0] in other.tensors and pair[0] not in model.tensors:
        return {**model.tensors, pair[0]: model.tensors[pair[1]]}
    return model.tensors

"""Damages checkpoints of every format, and reports whatever is not a quick CheckpointError in bounded memory.

    pip install atheris
    python -m tests.fuzz WORK -max_total_time=600    # any of libFuzzer's flags
    python -m tests.fuzz WORK WORK/findings/NAME     # one finding again, with its traceback

WORK keeps the seeds, the corpus and one input for each place that failed. Make each finding a test in
tests/test_fuzz_findings.py. To aim at some formats, delete the others from WORK/seeds. Tracing makes the unpickler
slow; TRACED="optimum_ckpt.backends optimum_ckpt.api" traces those packages alone.
"""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris

from .damage import damaged

os.environ |= {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}  # a damaged config can name a Hub model

with atheris.instrument_imports(include=os.environ.get("TRACED", "optimum_ckpt").split()):
    from optimum_ckpt import CheckpointError, consolidate, export, inspect_checkpoint, quantize, verify
    from optimum_ckpt.core.files import File
    from optimum_ckpt.formats.gguf_file import read_gguf

MEMORY_BYTES = 2 << 30  # of address space
CPU_SECONDS = 3
PARSED = re.compile(r"(?!optimizer|rng|scheduler).*\.(json|pt|bin|safetensors|gguf|metadata|distcp)")


class TooSlow(BaseException):
    pass


class Choices:
    def __init__(self, data):
        self._provider = atheris.FuzzedDataProvider(data)

    def __bool__(self):
        return self._provider.remaining_bytes() > 0

    def pick(self, items):
        return items[self._provider.ConsumeIntInRange(0, len(items) - 1)]


def calls(seed, output):
    if seed.name == "gguf":
        return [lambda: [each.shape for each in read_gguf(File.at(seed / "model.gguf"))[0].values()]]
    if seed.name == "release":
        return [partial(verify, seed)]
    step = next(seed.glob("checkpoint-*"), seed)
    options = {"lora_alpha": 8} if seed.name == "zero3-frozen" else {}
    found = [partial(consolidate, step, output, dry_run=True, **options), partial(inspect_checkpoint, seed)]
    if step != seed:
        found += [partial(export, seed, output, step=which, dry_run=True) for which in ("latest", "best")]
        found += [partial(quantize, step, output, scheme=name, dry_run=True) for name in ("fp8", "bitnet", "q8_0")]
    return found


def try_one(work, files, data):
    choices = Choices(data)
    seed = choices.pick(list(files))
    path, call = choices.pick(files[seed]), choices.pick(calls(seed, work / "output"))
    original = path.read_bytes()
    path.write_bytes(damaged(path.name, original, choices))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        with suppress(CheckpointError):
            call()
    except (Exception, TooSlow) as error:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        frame = [each for each in traceback.extract_tb(error.__traceback__) if "optimum_ckpt" in each.filename][-1]
        finding = work / f"findings/{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not finding.exists() or str(finding) in sys.argv:
            finding.write_bytes(data)
            print(f"FINDING {finding.name} in {path}\n{traceback.format_exc(-4)[-1500:]}", flush=True)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        path.write_bytes(original)


def interrupt(*_):
    raise TooSlow


def main(work, *flags):
    work = Path(work).resolve()
    if not (work / "seeds").exists():
        subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", work / "seeds"], check=True)
    shutil.rmtree(work / "damaged", ignore_errors=True)
    shutil.copytree(work / "seeds", work / "damaged")
    for name in ("corpus", "findings"):
        (work / name).mkdir(exist_ok=True)
    files = {}
    for seed in sorted((work / "damaged").iterdir()):
        paths = [path for path in sorted(seed.rglob("*")) if path.is_file() and PARSED.fullmatch(path.name)]
        kinds = {re.sub(r"\d+", "", path.name): path for path in reversed(paths)}  # the first rank stands for all
        files[seed] = list(kinds.values())
        for call in calls(seed, work / "output"):  # so that no import is timed
            try:
                call()
            except CheckpointError as error:
                print(f"The sound {seed.name} gets no further than: {error}")

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, interrupt)
    corpus = [] if any(not flag.startswith("-") for flag in flags) else [str(work / "corpus")]
    defaults = ["-max_len=14", "-len_control=0", "-timeout=30", f"-artifact_prefix={work}/findings/"]
    atheris.Setup([sys.argv[0], *defaults, *flags, *corpus], partial(try_one, work, files))
    atheris.Fuzz()


main(*sys.argv[1:])

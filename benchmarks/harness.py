"""How a job is described and measured. It imports nothing heavy: a child's peak memory starts from its parent's."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


@dataclass(frozen=True)
class Input:
    """A folder made by `function(folder, *arguments)`, in a process of its own."""

    function: str  # "module:name"
    arguments: tuple[object, ...] = ()
    requirements: tuple[str, ...] = ()  # where the maker needs an environment of its own

    def build(self, work: Path) -> Path:
        module, name = self.function.split(":")
        folder = work / "inputs" / "-".join(map(str, (name, *self.arguments)))
        if not folder.exists():
            partial = folder.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            code = f"import pathlib, {module} as m; m.{name}(pathlib.Path({str(partial)!r}), *{self.arguments!r})"
            subprocess.run([python_with(self.requirements, work), "-c", code], check=True, cwd=ROOT, env=ENVIRONMENT)
            partial.rename(folder)
        return folder


@dataclass(frozen=True)
class Peer:
    name: str
    requirements: tuple[str, ...]  # peers have conflicting pins; () runs it in our environment
    command: str  # the arguments of `python`, with {input} and {output}


@dataclass(frozen=True)
class Job:
    name: str
    input: Input
    command: str  # the arguments of `optimum-cli`, with {input} and {output}
    peer: Peer | None = None
    _: KW_ONLY
    must_be: float = 1  # times faster than the peer
    within_cp: float | None = None  # times `cp -r` and `sync`
    under_mb: int = 300
    copy: str = "cp -r {input} {output}"  # the same bytes, moved by cp
    check: str | None = "benchmarks.compare:same_tensors"  # given our output and the peer's
    cold: bool = False  # evict the input from the page cache before each run
    compiles: bool = False  # start without cached kernels, as after installing
    program: str = "optimum-cli"
    headline: str | None = None  # its label, if it is in the chart


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float


def python_with(requirements: Sequence[str], work: Path) -> str:
    if not requirements:
        return sys.executable
    folder = work / "environments" / requirements[0].partition("=")[0]
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (["torch"], requirements):
            pip = [folder / "bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", *packages]
            subprocess.run(pip, check=True, env=ENVIRONMENT)
        (folder / "ready").touch()
    return str(folder / "bin/python")


def measure(job: Job, work: Path, runs: int, with_peer: bool) -> dict[str, Timing]:
    """The median of `runs` whole processes for each contender, in turn, after one warm-up."""
    source = job.input.build(work)
    commands = {"ours": f"{shlex.quote(str(Path(sys.executable).with_name(job.program)))} {job.command}"}
    if job.compiles:
        commands["ours"] = f"NUMBA_CACHE_DIR={{output}}.kernels {commands['ours']} && rm -r {{output}}.kernels"
    commands["cp"] = f"{job.copy} && sync"
    if job.peer and with_peer:
        commands["peer"] = f"{shlex.quote(python_with(job.peer.requirements, work))} {job.peer.command}"
    outputs = {who: work / "outputs" / who for who in commands}
    timings: dict[str, list[Timing]] = {who: [] for who in commands}
    (work / "outputs").mkdir(exist_ok=True)
    for _ in range(1 + runs):
        for who, command in commands.items():
            shutil.rmtree(outputs[who], ignore_errors=True)
            os.sync()
            if job.cold:
                _evict(source)
            timings[who].append(
                _time(command.format(input=shlex.quote(str(source)), output=shlex.quote(str(outputs[who]))))
            )
        shutil.rmtree(outputs["cp"])
    if job.check and "peer" in commands:
        module, name = job.check.split(":")
        code = f"import pathlib, sys, {module} as m; m.{name}(*map(pathlib.Path, sys.argv[1:]))"
        subprocess.run([sys.executable, "-c", code, outputs["ours"], outputs["peer"]], check=True, cwd=ROOT)
    shutil.rmtree(work / "outputs")
    return {
        who: Timing(statistics.median(t.seconds for t in timed), max(t.peak_mb for t in timed))
        for who, (_, *timed) in timings.items()
    }


def _time(command: str) -> Timing:
    started = time.perf_counter()
    process = subprocess.Popen(
        command, shell=True, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    printed = process.stdout.read() if process.stdout else b""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{printed.decode(errors='replace')[-3000:]}")
    return Timing(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)


def _evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

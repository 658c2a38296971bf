"""The installed optimum-cli. In an environment with optimum-neuron, the same tests run beside its commands."""

import json
import os
import pty
import subprocess
import sys
from importlib.metadata import distributions

import pytest

import optimum_ckpt
from optimum_ckpt.commands import arguments, terminal
from optimum_ckpt.quantization import GGUF_SCHEMES, SCHEMES

from .support.models import load, save_tiny
from .support.outputs import CLI, assert_same_tensors, cli, tensors_in

HAS_OPTIMUM_NEURON = any(distributions(name="optimum-neuron"))


def test_neuron_consolidate_is_a_drop_in(case, tmp_path):
    folder = case("neuron/llama-tp2-dp2-xser-zero1")
    first = cli("neuron", "consolidate", folder / "checkpoint")
    assert first.stdout.splitlines()[0] == f"Read {folder / 'checkpoint'}: neuron checkpoint (TP 2, PP 1)"
    assert_same_tensors(tensors_in(folder / "checkpoint"), tensors_in(folder / "expected"))

    assert cli("neuron", "consolidate", "-f", "pytorch", folder / "checkpoint", "-q").stdout == ""
    assert not (folder / "checkpoint/model.safetensors").exists()
    assert_same_tensors(load(folder / "checkpoint").state_dict(), tensors_in(folder / "expected"))


def test_optimum_neurons_other_commands_stay():
    assert ("{cache,consolidate,serve}" if HAS_OPTIMUM_NEURON else "{consolidate}") in cli("neuron", "--help").stdout


def test_output_may_follow_options_and_json_is_the_result(tmp_path):
    save_tiny(tmp_path / "source")
    run = cli("ckpt", "quantize", tmp_path / "source", "--scheme", "bitnet", tmp_path / "out", "--json")
    result = json.loads(run.stdout)
    assert (result["output"], result["scheme"]) == (str(tmp_path / "out"), "bitnet")
    assert result["files"] == sorted(path.name for path in (tmp_path / "out").iterdir())


def test_the_summary_says_that_it_is_an_adapter(case, tmp_path):
    run = cli("ckpt", "consolidate", case("neuron/lora-llama-tp2-trained") / "checkpoint", tmp_path / "out")
    assert "LoRA adapter (default), not a full model" in run.stdout
    assert run.stdout.count("Replicas differ") == 1


@pytest.mark.parametrize("flags", [(), ("--traceback",)])
def test_an_error_is_one_line_unless_a_traceback_is_asked_for(tmp_path, flags):
    run = cli("ckpt", "consolidate", tmp_path / "absent", *flags)
    assert (run.returncode, run.stdout, "Traceback" in run.stderr) == (1, "", bool(flags))
    assert run.stderr.endswith(f"{tmp_path / 'absent'} does not exist.\n")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("consolidate a b --max_shard_size=1GB", "Did you mean --max-shard-size?"),
        ("consolidate a b --scheme fp8", "`optimum-cli ckpt quantize` does"),
        ("verify a b", "like this: optimum-cli ckpt verify model"),
    ],
)
def test_an_unknown_argument_is_one_line_of_advice(words, advice):
    run = cli("ckpt", *words.split())
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert advice in run.stderr


@pytest.mark.skipif(HAS_OPTIMUM_NEURON, reason="its own commands import torch")
def test_converting_imports_no_torch_and_help_no_numpy(case, tmp_path):
    def imported(*words):
        run = cli(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
        assert run.returncode == 0, run.stderr
        return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}

    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    assert not {"numpy", "rich"} & imported("ckpt", "--help")
    assert not {"torch", "transformers", "numba"} & imported("neuron", "consolidate", checkpoint, "a")
    for words in (["quantize", checkpoint, "--scheme", "bitnet"], ["export", checkpoint], ["inspect", checkpoint]):
        assert not {"torch", "transformers"} & imported("ckpt", *words)
    assert not {"torch", "transformers"} & imported("ckpt", "verify", "a", "--against", checkpoint)


@pytest.mark.skipif(HAS_OPTIMUM_NEURON, reason="the same help, after seconds of its imports")
@pytest.mark.parametrize(
    "command",
    ["neuron consolidate", *(f"ckpt {name}" for name in ("consolidate", "quantize", "export", "inspect", "verify"))],
)
def test_every_help_has_an_example(command):
    printed = cli(*command.split(), "--help").stdout
    assert printed.startswith(f"usage: optimum-cli {command} ")
    assert f"examples:\n  optimum-cli {command} " in printed


def test_help_lists_every_scheme():
    assert {*SCHEMES, *GGUF_SCHEMES} <= {word.strip(",;") for word in arguments.SCHEMES.split()}


def test_a_terminal_gets_a_progress_bar(tmp_path):
    save_tiny(tmp_path / "source")
    screen, device = pty.openpty()
    words = [CLI, "ckpt", "consolidate", tmp_path / "source", tmp_path / "out"]
    subprocess.run(words, stderr=device, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    assert "kB" in os.read(screen, 1 << 16).decode()


def test_a_log_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(terminal.time, "monotonic", iter([0, 1, 10, 11]).__next__)
    with terminal.progress_display(quiet=False) as update:
        for done in (1e8, 1e9, 2e9):
            update(int(done), int(4e9))
    monkeypatch.undo()
    assert capsys.readouterr().err == "1.0 GB of 4.0 GB, 100.0 MB/s, 30 s left\n"


def test_importing_the_package_loads_nothing_and_every_name_resolves():
    code = "import sys, optimum_ckpt; sys.exit(bool({'numpy', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert [getattr(optimum_ckpt, name).__name__ for name in optimum_ckpt.__all__] == optimum_ckpt.__all__

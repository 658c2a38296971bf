"""Reads outputs with the real consumers, and runs the real command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from optimum_ckpt import DamagedCheckpointError, consolidate

CLI = str(Path(sys.executable).with_name("optimum-cli"))


def cli(*words, **options):
    return without_noise(subprocess.run([CLI, *map(str, words)], capture_output=True, text=True, **options))


def without_noise(run):
    """optimum-neuron, where it is installed, warns on every start that there is no Neuron device."""
    run.stderr = re.sub(
        r"No major for neuron.*\n|.*UserWarning: It seems this is running on a CPU.*\n.*\n", "", run.stderr
    )
    return run


def tensors_in(folder):
    states = [load_file(file) for file in sorted(folder.glob("*.safetensors"))]
    states += [torch.load(file, weights_only=True) for file in sorted(folder.glob("*_model*.bin"))]
    return {name: tensor for state in states for name, tensor in state.items()}


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_same_tensors(got, expected):
    """Names, dtypes, shapes and bits."""
    assert expected
    assert sorted(got) == sorted(expected)
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(got[name]), bits(tensor)), name


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def snapshot(folder):
    """Everything under a folder, hidden entries included."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def truncate(path, by=100):
    path.write_bytes(path.read_bytes()[:-by])


def assert_refused(source, match, error=DamagedCheckpointError, **options):
    """Before anything is written."""
    before = snapshot(source.parent)
    with pytest.raises(error, match=match):
        consolidate(source, source.parent / "out", **options)
    assert snapshot(source.parent) == before

"""Sizes at which 32-bit offsets, shard limits and whole-tensor buffers would show."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from optimum_ckpt.backends.hints import Hints
from optimum_ckpt.backends.huggingface import read

from .support.lazy import to_torch
from .support.models import load, tiny_model
from .support.outputs import read_config

ROWS, WIDTH = 2_200_000, 1024  # an embedding of 4.5 GB
MEASURED = (
    "import sys, optimum_ckpt; optimum_ckpt.consolidate(*sys.argv[1:3], format=sys.argv[3], workers=2);"
    "print(open('/proc/self/status').read())"
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and sparse files")


@pytest.fixture
def source(tmp_path):
    """A sparse file: a 5.1 GB model that is zero but for the first and last rows of each tensor."""
    if shutil.disk_usage(tmp_path).free < 12e9:
        pytest.skip("needs 12 GB of disk")
    with torch.device("meta"):
        model = tiny_model(vocab_size=ROWS, hidden_size=WIDTH, intermediate_size=49152, tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "source")
    header, position, marks = {}, 0, {}
    for name, parameter in model.named_parameters():
        header[name] = {
            "dtype": "BF16",
            "shape": parameter.shape,
            "data_offsets": [position, position + parameter.nbytes],
        }
        marks[name] = torch.randn(2, 8).bfloat16()
        position += parameter.nbytes
    text = json.dumps(header).encode().ljust(8184)
    with (tmp_path / "source/model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (first, last) in marks.items():
            start, stop = header[name]["data_offsets"]
            for place, mark in ((start, first), (stop - 16, last)):
                file.seek(8192 + place)
                file.write(mark.view(torch.uint8).numpy())
    yield tmp_path / "source", marks
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_a_model_above_5_gb_comes_out_whole_in_shards_and_in_little_memory(source, tmp_path, format):
    folder, marks = source
    status = subprocess.check_output([sys.executable, "-c", MEASURED, folder, tmp_path / "out", format], text=True)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 150_000

    index = read_config(tmp_path / "out", next((tmp_path / "out").glob("*.index.json")).name)
    assert index["metadata"]["total_size"] > 5e9
    assert len(set(index["weight_map"].values())) == 2
    loaded, reread = load(tmp_path / "out").state_dict(), read(tmp_path / "out", Hints()).model.tensors
    for name, (first, last) in marks.items():
        assert torch.equal(loaded[name].view(-1)[:8], first)
        assert torch.equal(loaded[name].view(-1)[-8:], last)
        assert torch.equal(
            to_torch(reread[name].reshape((reread[name].size,)).narrow(0, reread[name].size - 8, 8)), last
        )

"""What `make demo` runs: real Neuron shards become a model, then a BitNet model, and transformers loads both."""

import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # BitNet's layers would otherwise need a C++ compiler

import torch
from transformers import AutoModelForCausalLM

# Written by optimum-neuron's trainer over four ranks. Its weights are random, so the tokens mean nothing.
CASE = Path(__file__).parent.parent / "tests/cases/neuron/qwen3-tp4-gqa-fused-tied.tar.xz"

with tempfile.TemporaryDirectory() as folder, tarfile.open(CASE) as archive:
    archive.extractall(folder, filter="data")
    for command in ("neuron consolidate checkpoint model", "ckpt quantize checkpoint model-1bit --scheme bitnet"):
        print(f"\n$ optimum-cli {command}", flush=True)
        subprocess.run([Path(sys.executable).with_name("optimum-cli"), *shlex.split(command)], cwd=folder, check=True)

    for name in ("model", "model-1bit"):
        model = AutoModelForCausalLM.from_pretrained(Path(folder, name))
        prompt = torch.tensor([[1, 5, 9]], device=model.device)
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, pad_token_id=0)
        layer = type(model.model.layers[0].mlp.up_proj).__name__
        print(f"\n{name}: loaded {type(model).__name__} with {layer} layers; it generates {tokens[0].tolist()}")

"""The input of the LoRA jobs, and the comparison of their outputs."""

from pathlib import Path

import peft
import torch
import transformers

from .compare import tensors_in
from .inputs import huggingface

MOST_DIFFERING_SHARE = 1e-3


def adapted(folder: Path, shape: str, rank: int, dora: bool) -> None:
    """A base, and a float32 adapter on all its linear layers."""
    huggingface(folder / "base", shape)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype="auto")
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", use_dora=dora)
    model = peft.get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)


def same_but_for_rounding(ours: Path, theirs: Path) -> None:
    """Two orders of a float32 sum round a few values to neighbouring bfloat16s."""
    got, expected = tensors_in(ours), tensors_in(theirs)
    if not expected or got.keys() != expected.keys():
        raise SystemExit(f"Only one output has {sorted(got.keys() ^ expected.keys())[:3]}")
    for name, tensor in expected.items():
        differing = got[name] != tensor
        torch.testing.assert_close(got[name][differing], tensor[differing], rtol=2**-7, atol=1e-7, msg=name)
        if differing.sum() > MOST_DIFFERING_SHARE * tensor.numel():
            raise SystemExit(f"The outputs differ in {int(differing.sum())} values of {name}")

"""Checks that we wrote what the peer wrote, before a time is reported."""

from pathlib import Path

import torch
from safetensors.torch import load_file


def tensors_in(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def same_tensors(ours: Path, theirs: Path) -> None:
    if different := tensors_in(ours).keys() ^ tensors_in(theirs).keys():
        raise SystemExit(f"Only one output has {sorted(different)[:3]}")
    includes_tensors(ours, theirs)


def includes_tensors(ours: Path, theirs: Path) -> None:
    """For optimum-neuron above 5 GB, where it keeps only its last shard."""
    got, expected = tensors_in(ours), tensors_in(theirs)
    wrong = [name for name, want in expected.items() if not _same_bits(got[name], want)]
    if wrong or not expected:
        raise SystemExit(f"The outputs differ in {len(wrong)} of {len(expected)} tensors: {wrong[:3]}")


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    raw = [tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*raw)

"""Large checkpoints with one file for each rank."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.support.dtensor import run_ranks, save_rank

from .inputs import random_model


def zero3(folder: Path, shape: str, ranks: int, with_moments: bool) -> None:
    """checkpoint/ in ZeRO-3's layout, and weights/ with as many bytes as its masters, for cp.

    DeepSpeed itself would hold every rank's gradients and moments in memory at once. Its zero_to_fp32 reads the result.
    """
    model = random_model(shape, torch.float32)
    model.save_pretrained(folder / "weights")
    model.config.save_pretrained(folder / "checkpoint")
    tag = folder / "checkpoint/global_step1"
    tag.mkdir()
    (folder / "checkpoint/latest").write_text(tag.name)

    state = model.state_dict()
    groups = [{name: each for name, each in state.items() if each.ndim == ndim} for ndim in (2, 1)]  # decayed or not
    described = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in state},
        "param_shapes": [{name: each.shape for name, each in group.items()} for group in groups],
        "buffer_names": [],
        "shared_params": {},
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "global_steps": 1,
        "ds_version": "0.20.4",
    }
    for rank in range(ranks):
        masters = [torch.cat([_piece(each, rank, ranks) for each in group.values()]) for group in groups]
        kept = enumerate(masters if with_moments else [])
        moments = {n: {"exp_avg": each / 10, "exp_avg_sq": each.square()} for n, each in kept}
        optimizer = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": {"state": moments}}
        torch.save(described, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save(
            {"optimizer_state_dict": optimizer | {"fp32_flat_groups": masters}},
            tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )


def _piece(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    width = -(-tensor.numel() // ranks)
    piece = tensor.flatten()[rank * width : (rank + 1) * width]
    return torch.nn.functional.pad(piece, (0, width - len(piece)))


def verl(folder: Path, shape: str, ranks: int) -> None:
    model = random_model(shape)
    model.config.save_pretrained(folder / "huggingface")
    run_ranks(ranks, _save_dtensors, model.state_dict(), folder, ranks)


def _save_dtensors(state: dict[str, Any], folder: Path, ranks: int) -> None:
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
    shards = {name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for name, each in state.items()}
    save_rank(shards, folder)

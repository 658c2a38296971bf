"""Large DCP checkpoints, written by real ranks."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from tests.support.dtensor import run_ranks

from .inputs import random_model


def fsdp(folder: Path, shape: str, ranks: int) -> None:
    """As accelerate and Trainer save the model."""
    _save(folder, shape, ranks, lambda state: dcp.save({"model": state}, checkpoint_id=folder))


def fsdp_with_optimizer(folder: Path, shape: str, ranks: int) -> None:
    def save(state: dict[str, Any]) -> None:
        moments = {name: {"exp_avg": tensor, "exp_avg_sq": tensor} for name, tensor in state.items()}
        optimizer = {"state": moments, "param_groups": [{"lr": 1e-4, "params": list(state)}]}
        dcp.save({"app": {"model": state, "optim": optimizer}}, checkpoint_id=folder)

    _save(folder, shape, ranks, save)


def dcp_safetensors(folder: Path, shape: str, ranks: int) -> None:
    class InTurn(dcp.HuggingFaceStorageWriter):
        def write_data(self, *arguments: Any) -> Any:
            with turn:  # a rank holds its share twice more while it writes
                return super().write_data(*arguments)

    turn, writer = multiprocessing.Lock(), InTurn(str(folder), save_distributed=True)
    _save(folder, shape, ranks, lambda state: dcp.save(state, storage_writer=writer))


def _save(folder: Path, shape: str, ranks: int, save: Any) -> None:
    def on_each_rank() -> None:
        mesh = init_device_mesh("cpu", (ranks,))
        rows = {name: tensor.chunk(ranks)[dist.get_rank()] for name, tensor in model.state_dict().items()}
        save({name: DTensor.from_local(tensor, mesh, [Shard(0)]) for name, tensor in rows.items()})

    model = random_model(shape)
    model.config.save_pretrained(folder)
    run_ranks(ranks, on_each_rank)

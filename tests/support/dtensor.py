"""Real ranks on this machine, and the per-rank files that they write. It needs nothing but torch."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


def run_ranks(world, function, *arguments):
    """Calls `function` on `world` ranks, joined by gloo over loopback. Forking spares each its import of torch."""
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_run, args=(rank, world, scratch, function, arguments)) for rank in range(world)]
        for rank in ranks:
            rank.start()
        while (running := [rank.sentinel for rank in ranks if rank.exitcode is None]) and not _any_failed(ranks):
            wait(running)
        failed = _any_failed(ranks)
        for rank in ranks:
            rank.kill()
            rank.join()
    assert not failed, "a rank failed; its traceback is on stderr"


def _any_failed(ranks):
    return any(rank.exitcode for rank in ranks)


def _run(rank, world, scratch, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", timedelta(minutes=5), world, rank)
    function(*arguments)
    dist.barrier()


def save_rank(state, folder, name="model_world_size_{world}_rank_{rank}.pt"):
    """This rank's file, under verl's name for it."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / name.format(world=dist.get_world_size(), rank=dist.get_rank()))


def fully_sharded(model, mesh):
    """FSDP2 around each layer of a transformers decoder, and around the whole."""
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model

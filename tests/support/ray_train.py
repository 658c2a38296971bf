"""A local Ray Train run. Ray's processes each import this module, so the heavy imports wait for the worker."""

import pickle
import subprocess
import sys
from pathlib import Path

from .ray_cluster import loopback_ray


def reported_checkpoints(folder):
    """Those of one run: the Trainer's, as Ray's callback reports it, and then one from `from_model`."""
    with loopback_ray() as environment:
        command = [sys.executable, "-c", f"import {__name__} as m; m.drive({str(folder)!r})"]
        subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    return pickle.loads((folder / "reported.pkl").read_bytes())


def drive(folder):
    import ray
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    try:
        run = ray.train.RunConfig(storage_path=f"{folder}/storage")
        result = DataParallelTrainer(work, train_loop_config={"folder": Path(folder)}, run_config=run).fit()
    finally:
        ray.shutdown()
    Path(folder, "reported.pkl").write_bytes(pickle.dumps([checkpoint for checkpoint, _ in result.best_checkpoints]))


def work(config):
    import ray.train
    import torch
    from ray.train.huggingface.transformers import RayTrainReportCallback

    from optimum_ckpt import HuggingFaceCheckpoint

    from .models import tiny_model, tiny_tokenizer
    from .training import make_trainer

    folder, model = config["folder"], tiny_model(dtype=torch.float32)
    make_trainer(folder / "run", model, RayTrainReportCallback(), tokenizer=tiny_tokenizer(), save_steps=6).train()
    checkpoint = HuggingFaceCheckpoint.from_model(model, path=folder / "final", preprocessor={"mean": 3})
    ray.train.report({}, checkpoint=checkpoint.to_ray())

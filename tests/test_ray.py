"""Against a real local Ray cluster of two nodes."""

import os
import re
import signal
import subprocess
import threading
import time
from importlib.util import find_spec

import pytest

from optimum_ckpt import consolidate, export

from .support.manual import blocks, commands, needs_manual
from .support.models import save_tiny
from .support.outputs import CLI, cli, snapshot
from .support.ray_cluster import loopback_ray, two_nodes

pytestmark = pytest.mark.skipif(not all(map(find_spec, ("ray", "s3fs", "moto"))), reason="needs ray, s3fs and moto")
SHARDED = ("--max-shard-size", "60KB")


@pytest.fixture(scope="module")
def s3():
    from .support.s3 import local_s3

    with local_s3() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        s3.bucket = "runs"
        s3.client.create_bucket(Bucket=s3.bucket)
        yield s3


@pytest.fixture(scope="module")
def cluster(s3):
    with two_nodes() as (address, environment):
        yield ("--executor", "ray", "--ray-address", address), environment


def on(cluster, *words):
    return cli("ckpt", *words, *cluster[0], env=cluster[1])


@needs_manual
def test_the_manuals_commands(cluster, s3, tmp_path):
    save_tiny(tmp_path)
    s3.client.create_bucket(Bucket="models")
    for run in ("llama-70b", "llama-405b"):
        s3.upload(tmp_path, f"{run}/checkpoint-900")
    ((_, text),), (*_, address) = blocks("large-runs.md"), cluster[0]
    for words in commands(re.sub(r"(?<=--ray-address )\S+", address, text)):
        run = cli(*words, env=cluster[1])
        assert run.returncode == 0, run.stderr
    written = {entry["Key"] for entry in s3.client.list_objects_v2(Bucket="models")["Contents"]}
    assert {"llama-70b/manifest.json", "llama-405b/model.safetensors"} <= written


def test_the_bytes_equal_those_of_a_local_run(cluster, case, tmp_path):
    checkpoint = case("neuron/qwen3-tp4-gqa-fused-tied") / "checkpoint"
    run = on(cluster, "export", checkpoint, tmp_path / "ray", "--scheme", "bitnet", "--max-shard-size", "10KB")
    assert run.returncode == 0, run.stderr
    export(checkpoint, tmp_path / "local", scheme="bitnet", max_shard_size="10KB")
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "local")


@pytest.mark.parametrize(
    "name", ["neuron/llama-tp2-dp2-xser-zero1", "gpu/dcp_fsdp1_llama_w2_torch24", "gpu/zero3_trainer_llama_tied_w3"]
)
def test_s3_to_s3(cluster, s3, case, tmp_path, name):
    folder = case(name)
    source = s3.upload(folder / "checkpoint", name)
    run = on(
        cluster,
        "consolidate",
        source,
        s3.url(f"out/{name}"),
        *SHARDED,
        "--config",
        s3.upload(folder / "expected", f"config/{name}"),
    )
    assert run.returncode == 0, run.stderr
    consolidate(folder / "checkpoint", tmp_path / "local", max_shard_size="60KB", config=folder / "expected")
    assert s3.snapshot(f"out/{name}") == snapshot(tmp_path / "local")


def test_a_worker_that_is_killed_in_mid_upload_is_retried(cluster, s3, tmp_path):
    import psutil

    save_tiny(tmp_path / "source", vocab_size=2000)
    uploading, resume = threading.Event(), threading.Event()

    def hold_first_part(method, url):
        if "partNumber" in url and "model-" in url and not resume.is_set():
            uploading.set()
            resume.wait(60)

    s3.fault = hold_first_part
    words = [CLI, "ckpt", "consolidate", tmp_path / "source", s3.url("killed"), *SHARDED, *cluster[0]]
    with subprocess.Popen(words, env=cluster[1]) as process:
        assert uploading.wait(120)
        # Only descendants of this test, which are the cluster that it started.
        workers = [
            child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::_write")
        ]
        assert workers
        os.kill(workers[0].pid, signal.SIGKILL)
        time.sleep(0.2)
        resume.set()
    assert process.returncode == 0
    assert s3.snapshot("killed") == snapshot(
        consolidate(tmp_path / "source", tmp_path / "local", max_shard_size="60KB").output
    )
    assert not s3.open_uploads()


def test_a_workers_error_is_one_line_and_leaves_nothing(cluster, tmp_path):
    model = save_tiny(tmp_path / "source")
    model.model.norm.weight.data[0] = 1e9
    model.save_pretrained(tmp_path / "source")
    run = on(
        cluster, "consolidate", tmp_path / "source", tmp_path / "out", "--dtype", "fp16", "--max-shard-size", "10KB"
    )
    assert (run.returncode, run.stderr.splitlines()[-1]) == (
        1,
        "error: model.norm.weight has values too large for float16. Choose a wider --dtype.",
    )
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_path_that_workers_cannot_see_is_refused_up_front(cluster, tmp_path):
    save_tiny(tmp_path / "source")
    # Each process has its own /proc/self, as each machine has its own disk.
    run = cli(
        "ckpt", "consolidate", "/proc/self/cwd/source", tmp_path / "out", *cluster[0], env=cluster[1], cwd=tmp_path
    )
    assert run.returncode == 1
    assert "cannot see /proc/self/cwd/source/" in run.stderr
    assert not (tmp_path / "out").exists()


def test_without_an_address_a_local_cluster_is_started(tmp_path):
    save_tiny(tmp_path / "source")
    with loopback_ray() as environment:
        run = cli("ckpt", "consolidate", tmp_path / "source", tmp_path / "ray", "--executor", "ray", env=environment)
    assert run.returncode == 0, run.stderr
    assert snapshot(tmp_path / "ray") == snapshot(consolidate(tmp_path / "source", tmp_path / "local").output)

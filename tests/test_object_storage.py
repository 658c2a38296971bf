"""Against a real S3-compatible server on loopback."""

import itertools
import json
import os
import time
import uuid

import pytest
import torch

from optimum_ckpt import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    OptionError,
    OutputError,
    consolidate,
    export,
    inspect_checkpoint,
    quantize,
    verify,
)

from .support.killing import signalled
from .support.models import save_tiny, tiny_tokenizer
from .support.outputs import cli, snapshot

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")

from .support.s3 import SECRET, local_s3  # noqa: E402

LOCK = "out/.optimum-ckpt-partial/lock"


@pytest.fixture(scope="module")
def server():
    with local_s3() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        yield s3
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(server):
    server.bucket, server.fault = uuid.uuid4().hex, lambda method, url: None
    server.client.create_bucket(Bucket=server.bucket)
    return server


@pytest.fixture
def model(tmp_path):
    """14 MB, so that its upload has several parts."""
    save_tiny(tmp_path / "model", vocab_size=110_000)
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def files_in(result):
    return {name: content for name, content in snapshot(result.output).items() if content is not False}


@pytest.mark.parametrize(
    "name",
    [
        "neuron/llama-tp2-pp2-xser-tied",
        "neuron/lora-llama-tp2-pp2-named",
        "gpu/dcp_fsdp1_llama_w2_torch24",
        "gpu/zero3_trainer_llama_tied_w3",
        "gpu/verl_fsdp1_llama_w2_torch24",
        "gpu/megatron_llama_tp2",
        "gpu/lightning_gpt2_tied",
    ],
)
def test_s3_to_s3_gives_the_bytes_of_a_local_run(s3, case, tmp_path, name):
    folder = case(name)
    s3.upload(folder, "my case é")
    options = {"max_shard_size": "100KB"} | ({} if "lora" in name else {"config": s3.url("my case é/expected")})
    consolidate(s3.url("my case é/checkpoint/"), s3.url("out"), **options)
    assert s3.snapshot("out") == files_in(consolidate(folder / "checkpoint", tmp_path / "out", **options))
    assert not s3.open_uploads()


def test_every_command(s3, tmp_path):
    for number in (5, 10):
        save_tiny(tmp_path / f"run/checkpoint-{number}", seed=number)
    run = s3.upload(tmp_path / "run", "run")
    assert [step.step for step in inspect_checkpoint(run).steps] == [5, 10]
    assert str(quantize(f"{run}/checkpoint-5", scheme="bitnet")) == f"{run}/checkpoint-5-quantized"

    printed = cli("ckpt", "export", run, s3.url("release"), "--json")
    assert json.loads(printed.stdout)["output"] == s3.url("release")
    assert s3.snapshot("release") == files_in(export(tmp_path / "run", tmp_path / "release"))
    assert SECRET not in printed.stdout + printed.stderr
    assert verify(s3.url("release"), against=f"{run}/checkpoint-10").ok
    assert not verify(s3.url("release"), against=f"{run}/checkpoint-5").ok


def test_in_place_and_over_an_earlier_model(s3, case):
    source = s3.upload(case("neuron/granite-tp2-fused-mha") / "checkpoint", "step")
    before = s3.snapshot("step")
    consolidate(source, max_shard_size="100KB")
    with pytest.raises(OutputError, match="--overwrite"):
        consolidate(source)
    consolidate(source, overwrite=True)
    after = s3.snapshot("step")
    assert after.keys() - before.keys() == {"model.safetensors", "config.original.json"}
    assert after["config.original.json"] == before["config.json"]


def test_uploads_are_multipart_and_the_index_and_config_come_last(s3, model, tmp_path):
    s3.requests.clear()
    consolidate(model, s3.url("out"), max_shard_size="8MB")
    completed = [
        url.partition("?")[0].rpartition("/")[2]
        for method, url in s3.requests
        if method == "POST" and "uploadId" in url
    ]
    assert completed[-2:] == ["model.safetensors.index.json", "config.json"]
    assert any("partNumber=2" in url for _, url in s3.requests)
    assert s3.snapshot("out") == files_in(consolidate(model, tmp_path / "out", max_shard_size="8MB"))


def test_optimizer_state_is_not_fetched(s3, tmp_path):
    state = save_tiny(tmp_path / "model", vocab_size=8000).state_dict()
    moments = {
        number: {"exp_avg": torch.ones(t.shape), "exp_avg_sq": torch.ones(t.shape)}
        for number, t in enumerate(state.values())
    }
    (tmp_path / "step").mkdir()
    torch.save({"optimizer": {"state": moments, "param_groups": [{}]}, "model": state}, tmp_path / "step/last.pt")
    source, s3.bytes_served = s3.upload(tmp_path / "step", "step"), 0
    assert consolidate(source, tmp_path / "out").bytes * 1.1 > s3.bytes_served


@pytest.mark.parametrize("fault", [500, 503, "cut"])
def test_passing_faults_are_retried(s3, model, tmp_path, fault):
    source, seen = s3.upload(model, "model"), set()

    def once_each(method, url):
        kind = method, "list-type" in url, "partNumber" in url, "safetensors" in url, "uploadId" in url
        is_first = kind not in seen
        seen.add(kind)
        return (
            fault
            if is_first and (fault != "cut" or method == "GET") and (method, *kind[2:4]) != ("DELETE", False, False)
            else None
        )

    s3.fault = once_each
    consolidate(source, s3.url("out"))
    s3.fault = lambda method, url: None
    assert s3.snapshot("out") == files_in(consolidate(model, tmp_path / "out"))


@pytest.mark.parametrize("failing", ["partNumber=2", "/model/model.safetensors"])
def test_a_lasting_fault_aborts_the_uploads_and_keeps_the_earlier_output(s3, model, tmp_path, failing):
    save_tiny(tmp_path / "earlier")
    source, output, calls = s3.upload(model, "model"), s3.upload(tmp_path / "earlier", "out"), itertools.count()
    s3.fault = lambda method, url: 403 if failing in url and (method == "PUT" or next(calls) > 2) else None
    with pytest.raises(CheckpointError, match="Fault") as caught:
        consolidate(source, output, overwrite=True)
    assert SECRET not in str(caught.value)
    assert s3.snapshot("out") == snapshot(tmp_path / "earlier")
    assert not s3.open_uploads()


def test_a_listing_that_fails_is_an_error_and_not_an_absent_file(s3, model, tmp_path):
    source = s3.upload(model, "deep/model")
    s3.fault = lambda method, url: 403 if "list-type" in url and "model" not in url else None
    assert "tokenizer.json" in consolidate(source, tmp_path / "out").files  # it may not list above the source
    s3.fault = lambda method, url: 403 if "list-type" in url else None
    with pytest.raises(CheckpointNotFoundError, match=f"Cannot read {source}"):
        consolidate(source, tmp_path / "again")


def test_a_source_that_changes_meanwhile(s3, model, tmp_path):
    source, changed = s3.upload(model, "model"), bytearray((model / "model.safetensors").read_bytes())
    changed[-1] ^= 1

    def change(done, total):
        if done == total:
            s3.client.put_object(Bucket=s3.bucket, Key="model/model.safetensors", Body=changed)

    with pytest.raises(DamagedCheckpointError, match="changed while it was being read"):
        consolidate(source, tmp_path / "out", progress=change)


def test_the_same_command_resumes_after_a_kill(s3, model, tmp_path):
    words = "ckpt", "consolidate", s3.upload(model, "model"), s3.url("out"), "--max-shard-size", "8MB"
    signalled(*words, at="optimum_ckpt.execution.staging.base:Staging.record", call=2)
    assert len(s3.open_uploads()) == 2
    assert not [name for name in s3.snapshot("out") if not name.startswith(".")]
    assert "had finished 1 of the 2 shards" in cli(*words).stdout
    assert s3.snapshot("out") == files_in(consolidate(model, tmp_path / "out", max_shard_size="8MB"))
    assert not s3.open_uploads()


def test_an_upload_whose_id_was_never_recorded_is_aborted(s3, model):
    words = "ckpt", "consolidate", model, s3.url("out")
    signalled(*words, at="optimum_ckpt.execution.staging.remote:S3Staging.put", call=3)  # the lock, then the intent
    assert len(s3.open_uploads()) == 1
    consolidate(model, s3.url("out"))
    assert not s3.open_uploads()


def test_two_runs_onto_one_output(s3, model):
    def second_run(done, total):
        with pytest.raises(OutputError, match="Another run is writing"):
            consolidate(model, s3.url("out"))

    consolidate(model, s3.url("out"), progress=second_run)
    for until, is_refused in ((time.time() + 60, True), (time.time() - 1, False)):
        lease = {"host": "another machine", "pid": os.getpid(), "until": until}
        s3.client.put_object(Bucket=s3.bucket, Key=LOCK, Body=json.dumps(lease).encode())
        assert ("Another run" in cli("neuron", "consolidate", model, s3.url("out")).stderr) == is_refused


def test_bad_urls(s3, model):
    with pytest.raises(CheckpointNotFoundError, match="does not exist"):
        consolidate(s3.url("absent"), model)
    with pytest.raises(OutputError, match="No such file or bucket"):
        consolidate(model, "s3://no-such-bucket/out")
    with pytest.raises(OptionError, match="Cannot open"):
        consolidate("nonsense://a/b")
    with pytest.raises(OptionError, match="must not hold credentials") as caught:
        consolidate(f"s3://key:{SECRET}@bucket/a")
    assert SECRET not in str(caught.value)


def test_another_fsspec_file_system(model, tmp_path):
    there = consolidate(f"file://{model}", f"memory://{uuid.uuid4().hex}/out", max_shard_size="8MB")
    assert sorted(path.name for path in there.output.iterdir()) == there.files
    assert files_in(consolidate(there, tmp_path / "back")) == files_in(consolidate(model, tmp_path / "direct"))

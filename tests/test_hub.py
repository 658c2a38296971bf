"""The real command and the real Hub client, against a local stand-in."""

import json

import pytest

from .support.hub import READ_TOKEN, TOKEN, local_hub
from .support.models import load, save_tiny
from .support.outputs import assert_same_tensors, cli, snapshot, tensors_in


@pytest.fixture
def hub(tmp_path):
    save_tiny(tmp_path / "run/checkpoint-7")
    with local_hub(tmp_path / "hf") as hub:
        hub.run = lambda *words, **variables: cli("ckpt", *words, cwd=tmp_path, env=hub.environment | variables)
        yield hub


@pytest.mark.parametrize("flags", [(), ("--public",)])
def test_push_uploads_the_release_and_nothing_else(hub, tmp_path, flags):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/private-notes.txt").write_text("mine")
    run = hub.run("export", "run", "out", "--push-to-hub", "model", *flags)
    assert f"Uploaded to {hub.url}/me/model" in run.stdout, run.stderr
    assert hub.private == {"me/model": not flags}
    assert hub.files["me/model"] | {"private-notes.txt": b"mine"} == snapshot(tmp_path / "out")
    assert "private-notes.txt" not in hub.files["me/model"]
    assert b'from_pretrained("me/model")' in hub.files["me/model"]["README.md"]
    assert not any(TOKEN.encode() in content for content in hub.files["me/model"].values())


def test_the_manifest_lists_what_is_uploaded_and_not_a_kept_config(hub, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text('{"mine": true}')
    assert hub.run("export", "run", "out", "--push-to-hub", "me/model").returncode == 0
    uploaded = hub.files["me/model"]
    assert snapshot(tmp_path / "out").keys() - uploaded.keys() == {"config.original.json"}
    assert json.loads(uploaded["manifest.json"])["files"].keys() == uploaded.keys() - {"manifest.json"}


def test_push_removes_weights_that_would_shadow_the_new_ones(hub):
    hub.files["me/model"], hub.private["me/model"] = {"model.safetensors": b"old", "LICENSE": b"mine"}, True
    assert hub.run("export", "run", "--push-to-hub", "me/model", "--max-shard-size", "20KB").returncode == 0
    assert {"model.safetensors.index.json", "LICENSE"} <= hub.files["me/model"].keys()
    assert "model.safetensors" not in hub.files["me/model"]


@pytest.mark.parametrize(
    ("token", "repository", "message"),
    [
        ("", "me/model", "needs a Hub token"),
        ("hf_wrong", "me/model", "Nothing was converted"),
        (READ_TOKEN, "me/model", "read-only"),
        (TOKEN, "a/b/c", "Nothing was converted"),
        (TOKEN, "me/open", "Pass --public"),
    ],
)
def test_what_would_stop_the_upload_is_found_before_converting(hub, tmp_path, token, repository, message):
    hub.files["me/open"] = {}
    run = hub.run("export", "run", "out", "--push-to-hub", repository, HF_TOKEN=token)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    assert message in run.stderr
    assert not (tmp_path / "out").exists()


def test_a_failed_upload_leaves_the_release(hub, tmp_path):
    hub.refuses_commits = True
    run = hub.run("export", "run", "out", "--push-to-hub", "me/model")
    assert run.returncode == 1
    assert f"The release is complete in {tmp_path / 'out'}" in run.stderr
    load(tmp_path / "out")


def test_a_hub_id_as_source_and_as_config(hub, tmp_path):
    hub.files["me/model"] = snapshot(tmp_path / "run/checkpoint-7") | {"pytorch_model.bin": b"a second copy"}
    (tmp_path / "run/checkpoint-7/config.json").unlink()
    assert hub.run("consolidate", "run/checkpoint-7", "described", "--config", "me/model").returncode == 0
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert hub.run("consolidate", "me/model", "fetched").returncode == 0
    assert not list((tmp_path / "hf").rglob("*.bin"))
    assert_same_tensors(load(tmp_path / "described").state_dict(), tensors_in(tmp_path / "fetched"))

    run = hub.run("consolidate", "me/absent", "out")
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "me/absent does not exist here, and could not be fetched" in run.stderr


def test_inspecting_a_hub_id_fetches_no_weights(hub, tmp_path):
    model = save_tiny(tmp_path / "large", vocab_size=20_000)
    hub.files["me/model"] = snapshot(tmp_path / "large")
    run = hub.run("inspect", "me/model")
    assert f"{model.num_parameters():,} in" in run.stdout, run.stderr
    assert hub.bytes_served < 50_000

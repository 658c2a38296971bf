"""Output appears whole or not at all, and nothing else on the disk changes."""

import errno
import itertools
import os
import resource
import shutil
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers

from optimum_ckpt import DamagedCheckpointError, OutputError, consolidate, export, quantize, verify
from optimum_ckpt.execution import blocks, threads

from .support.killing import signalled
from .support.models import load, save_tiny, tiny_model
from .support.neuron import save_neuron
from .support.outputs import assert_same_tensors, cli, snapshot, tensors_in


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    save_tiny(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture(params=["new", "over an earlier one"])
def output(request, tmp_path):
    if request.param != "new":
        save_tiny(tmp_path / "deep/out", seed=1, num_hidden_layers=1)
    return tmp_path / "deep/out"


@pytest.mark.parametrize("options", [{}, {"format": "pytorch"}, {"dtype": "fp32"}, {"scheme": "bitnet"}], ids=str)
def test_bytes_do_not_depend_on_workers_or_block_size(source, tmp_path, monkeypatch, options):
    call = quantize if "scheme" in options else consolidate
    call(source, tmp_path / "small blocks", workers=7, **options)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 20)
    call(source, tmp_path / "one block", workers=1, **options)
    assert snapshot(tmp_path / "small blocks") == snapshot(tmp_path / "one block")


def test_hashed_shards_are_written_side_by_side_with_the_same_bytes(source, tmp_path, monkeypatch):
    export(source, tmp_path / "in turn", max_shard_size="20KB", workers=1)
    reports, fsync, calls, both = [], os.fsync, itertools.count(), threading.Barrier(2)

    def meet(descriptor):
        if next(calls) < 2:
            both.wait(timeout=20)
        fsync(descriptor)

    def progress(done, total):
        reports.append((threading.current_thread(), done / total))

    monkeypatch.setattr(os, "fsync", meet)
    export(source, tmp_path / "together", max_shard_size="20KB", workers=4, progress=progress)
    assert snapshot(tmp_path / "together") == snapshot(tmp_path / "in turn")
    assert {thread for thread, _ in reports} == {threading.current_thread()}
    assert reports[-1][1] == 1


@pytest.mark.parametrize("culprit", ["the disk", "the user"])
def test_shards_that_are_written_side_by_side_stop_together(source, output, tmp_path, monkeypatch, culprit):
    before, running = snapshot(tmp_path), threading.active_count()
    fail = Mock(side_effect=OSError(errno.EIO, "failed") if culprit == "the disk" else KeyboardInterrupt)
    if culprit == "the disk":
        monkeypatch.setattr(os, "fsync", fail)
    options = {"max_shard_size": "20KB", "workers": 4, "progress": fail if culprit == "the user" else None}
    with pytest.raises(OutputError if culprit == "the disk" else KeyboardInterrupt):
        export(source, output, overwrite=True, **options)
    assert threading.active_count() <= running
    assert snapshot(tmp_path) == before


def test_an_output_that_is_a_dangling_link(source, tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "scratch/model")
    with pytest.raises(OutputError, match="scratch/model, which does not exist"):
        consolidate(source, tmp_path / "out/final")


def test_a_file_system_that_refuses_direct_writes(source, tmp_path, monkeypatch):
    calls, pwrite = itertools.count(), os.pwrite

    def refuse_first(*arguments):
        if next(calls) == 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwrite(arguments[0], arguments[1][:1000], arguments[2])  # and short writes after that

    monkeypatch.setattr(os, "pwrite", refuse_first)
    consolidate(source, tmp_path / "out", workers=1)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


def test_a_disk_that_fills_up(source, output, tmp_path, monkeypatch):
    before, calls, pwrite = snapshot(tmp_path), itertools.count(), os.pwrite

    def fill_up(*arguments):
        if next(calls) > 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", fill_up)
    with pytest.raises(OutputError, match="No space left on device"):
        consolidate(source, output, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_disk_that_is_too_small_is_refused_at_once(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OutputError, match="its disk has 1,000 free"):
        consolidate(source, tmp_path / "out", dry_run=True)


def test_a_real_write_error_is_one_line(source, output, tmp_path):
    before = snapshot(tmp_path)
    run = cli(
        "neuron",
        "consolidate",
        source,
        output,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would cut a .pyc short
    )
    assert (run.returncode, run.stderr) == (
        1,
        f"error: Cannot write {output}: File too large. The source is unchanged.\n",
    )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c(source, output, tmp_path, number):
    before = snapshot(tmp_path)
    run = signalled("neuron", "consolidate", source, output, number=number, at="os:pwrite")
    assert (run.returncode, run.stderr.count("\n")) == (130, 1)
    assert snapshot(tmp_path) == before


def test_ctrl_c_during_the_final_renames_lets_them_finish(source, tmp_path):
    save_tiny(tmp_path / "out", seed=1, num_hidden_layers=1)
    assert (
        signalled("neuron", "consolidate", source, tmp_path / "out", number=signal.SIGINT, at="os:replace").returncode
        == 130
    )
    assert snapshot(tmp_path / "out").keys() == snapshot(source).keys()
    assert_same_tensors(load(tmp_path / "out").state_dict(), tensors_in(source))


def test_a_kill_leaves_the_earlier_state_and_the_next_run_cleans_up(source, output, tmp_path):
    before = tensors_in(output) if output.exists() else None
    assert signalled("neuron", "consolidate", source, output, at="os:fsync").returncode == -signal.SIGKILL
    assert output.exists() == bool(before)
    if before:
        assert_same_tensors(load(output).state_dict(), before)
    consolidate(source, output, overwrite=True)
    assert not list(tmp_path.rglob(".*"))


def test_between_the_final_renames_nothing_loads(source, tmp_path, monkeypatch):
    tiny_model(seed=1, num_hidden_layers=3).save_pretrained(tmp_path / "out", max_shard_size="20KB")
    replace, entry_points = Path.replace, []

    def watch(path, target):
        entry_points.append([file.name for file in target.parent.glob("model.safetensors*")])
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", watch)
    consolidate(source, tmp_path / "out", overwrite=True, max_shard_size="20KB")
    assert len(entry_points) > 3
    assert not any(entry_points)


def test_the_earlier_weights_are_deleted_only_once_the_new_model_is_in_place(source, tmp_path, monkeypatch):
    save_tiny(tmp_path / "out", seed=1)
    replace, links = Path.replace, []

    def watch(path, target):
        links.append(os.fstat(earlier.fileno()).st_nlink)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", watch)
    with (tmp_path / "out/model.safetensors").open("rb") as earlier:
        consolidate(source, tmp_path / "out", overwrite=True)
        assert set(links) == {1}
        assert os.fstat(earlier.fileno()).st_nlink == 0


def test_a_folder_named_like_weights_is_refused_before_anything_is_removed(source, tmp_path):
    save_tiny(tmp_path / "out", seed=1)
    (tmp_path / "out/pytorch_model.bin").mkdir()
    (tmp_path / "out/pytorch_model.bin/notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(OutputError, match=r"pytorch_model\.bin is a folder"):
        consolidate(source, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_second_run_needs_overwrite(source, tmp_path):
    consolidate(source, tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(OutputError, match="--overwrite"):
        consolidate(source, tmp_path / "out", format="pytorch")
    assert snapshot(tmp_path) == before


def test_replacing_removes_stale_weights_and_nothing_else(source, tmp_path):
    consolidate(source, tmp_path / "out", max_shard_size="10KB")
    mine = ["notes.txt", "model-best.safetensors", "optimizer.bin"]
    for name in mine:
        (tmp_path / "out" / name).write_text("mine")
    consolidate(source, tmp_path / "out", format="pytorch", overwrite=True)
    assert sorted(snapshot(tmp_path / "out")) == sorted(
        [*mine, "config.json", "generation_config.json", "pytorch_model.bin"]
    )


def test_two_runs_onto_one_output_do_not_mix(source, output):
    refusals = []

    def second_run(done, total):
        with pytest.raises(OutputError, match="Another run is writing") as caught:
            consolidate(source, output, overwrite=True, dtype="fp32")
        refusals.append(caught)

    consolidate(source, output, overwrite=True, progress=second_run)
    assert refusals
    assert_same_tensors(tensors_in(output), tensors_in(source))


@pytest.mark.parametrize("alias", ["source", "link", "source/../source"])
def test_source_weights_are_never_replaced(source, tmp_path, alias):
    (tmp_path / "link").symlink_to(source)
    before = snapshot(source)
    with pytest.raises(OutputError, match="the source itself"):
        consolidate(source, tmp_path / alias, overwrite=True, dtype="fp16")
    assert snapshot(source) == before


def test_converting_in_place_keeps_the_source_weights(source):
    state = tensors_in(source)
    torch.save(state, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    before = snapshot(source)
    assert consolidate(source).files == ["model.safetensors"]
    assert before.items() < snapshot(source).items()


@pytest.mark.parametrize("change", [Path.unlink, lambda path: os.utime(path, ns=(1, 1))], ids=["vanishes", "changes"])
def test_a_source_that_changes_meanwhile_is_an_error(source, tmp_path, change):
    with pytest.raises(DamagedCheckpointError, match=r"model\.safetensors (is missing|changed)"):
        consolidate(
            source,
            tmp_path / "out",
            progress=lambda done, _: 9000 < done <= 9000 + 4096 and change(source / "model.safetensors"),
        )
    assert not (tmp_path / "out").exists()


def test_files_get_the_umask(source, tmp_path):
    earlier = os.umask(0o027)
    try:
        consolidate(source, tmp_path / "out")
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750


def test_a_dry_run_plans_the_same_and_writes_nothing(source, tmp_path):
    planned = consolidate(source, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    consolidate(source, tmp_path / "out")
    written = snapshot(tmp_path / "out")
    assert (planned.files, planned.bytes) == (sorted(written), sum(map(len, written.values())))


def test_an_output_that_is_a_file(source):
    with pytest.raises(OutputError, match="must be a folder"):
        consolidate(source, source / "config.json" / "out")


def test_more_input_files_than_descriptors(tmp_path):
    model = tiny_model(num_attention_heads=16, num_key_value_heads=16, num_hidden_layers=10)
    save_neuron(tmp_path / "source", model.state_dict(), model.config.to_diff_dict(), tp=16)
    run = cli(
        "neuron",
        "consolidate",
        tmp_path / "source",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    assert run.returncode == 0, run.stderr
    assert_same_tensors(tensors_in(tmp_path / "source"), model.state_dict())


SHARDED = ("--max-shard-size", "10KB")


def test_the_same_command_resumes_after_a_kill(source, output, tmp_path):
    signalled("ckpt", "export", source, output, *SHARDED, "--overwrite", "--workers=1", at="os:fsync", call=4)
    done = []
    result = export(source, output, max_shard_size="10KB", overwrite=True, progress=lambda *counts: done.append(counts))
    assert "which had finished 3 of the" in " ".join(result.notes)
    assert done[-1][0] == done[-1][1] < result.bytes
    assert snapshot(output) == snapshot(export(source, tmp_path / "unbroken", max_shard_size="10KB").output)
    assert verify(output).ok
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("change", ["source", "options"])
def test_nothing_is_resumed_from_another_source_or_other_options(source, tmp_path, change):
    signalled("ckpt", "consolidate", source, tmp_path / "out", *SHARDED, at="os:fsync", call=4)
    if change == "source":
        save_tiny(source, seed=1)
    dtype = torch.float16 if change == "options" else torch.bfloat16
    result = consolidate(source, tmp_path / "out", max_shard_size="10KB", dtype=dtype)
    assert "Resumed" not in " ".join(result.notes)
    assert_same_tensors(tensors_in(tmp_path / "out"), {name: t.to(dtype) for name, t in tensors_in(source).items()})
    assert sorted(snapshot(tmp_path / "out")) == result.files


def test_a_kill_between_the_final_renames_is_finished_by_the_same_command(source, tmp_path):
    (tmp_path / "out").mkdir()
    signalled("ckpt", "consolidate", source, tmp_path / "out", *SHARDED, at="os:replace", call=3)
    with pytest.raises(OSError, match=r"model\.safetensors|config\.json"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    consolidate(source, tmp_path / "out", max_shard_size="10KB")
    assert_same_tensors(load(tmp_path / "out").state_dict(), tensors_in(source))
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({"cpu.max": "max 100000"}, 7),
        ({"cpu.max": "150000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 7),
    ],
)
def test_default_workers_respect_affinity_and_container_limits(tmp_path, monkeypatch, files, workers):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert threads.default_workers() == workers

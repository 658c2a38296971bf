"""Hugging Face folders as the source, and what every source shares: config, tokenizer, names and ties."""

import json
import shutil
from importlib import import_module

import pytest
import torch
import transformers
from safetensors.torch import save_file

from optimum_ckpt import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError, OptionError, consolidate
from optimum_ckpt.transforms.architectures import FAMILIES
from optimum_ckpt.transforms.experts import EXPERT_NAMES
from optimum_ckpt.transforms.precision import KEPT_FROM_FLOAT16, KEPT_IN_FLOAT32

from .support.models import IS_TRANSFORMERS_5, load, logits, save_tiny, tiny_model, tiny_tokenizer
from .support.outputs import assert_same_tensors, edit_json, read_config, snapshot, tensors_in, truncate

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def save_state(folder, state, config):
    """As a training loop would: the names of the live model."""
    config.save_pretrained(folder)
    torch.save(state, folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("size", ["10KB", "5GB"])
def test_round_trip_through_both_formats(tmp_path, size):
    model = tiny_model("qwen2")
    model.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    consolidate(tmp_path / "source", tmp_path / "bin", format="pytorch", max_shard_size=size)
    consolidate(tmp_path / "bin", tmp_path / "back", max_shard_size=size)
    for name in ("bin", "back"):
        assert_same_tensors(load(tmp_path / name).state_dict(), model.state_dict())
        assert len(list((tmp_path / name).glob("*.index.json"))) == (size == "10KB")
        assert read_config(tmp_path / name) == read_config(tmp_path / "source")
        assert (tmp_path / name / "tokenizer.json").read_bytes() == (tmp_path / "source/tokenizer.json").read_bytes()


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_of_families_knows_every_tensor(tmp_path, family, biases):
    """No tensor of transformers' class is unknown to it, and the loss of any one is noticed."""
    save_tiny(tmp_path / "source", family, **({"attention_bias": True, "mlp_bias": True} if biases else {}))
    assert not [note for note in consolidate(tmp_path / "source", tmp_path / "out").notes if "Kept" in note]
    state = tensors_in(tmp_path / "out")
    for lost in [name for name in state if ".0." not in name]:
        save_file({name: state[name] for name in state if name != lost}, tmp_path / "source/model.safetensors")
        with pytest.raises(DamagedCheckpointError, match=f"lacks {lost}"):
            consolidate(tmp_path / "source", tmp_path / "again")


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_missing_layer(tmp_path, family):
    save_tiny(tmp_path, family)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(DamagedCheckpointError, match="lacks layer 2"):
        consolidate(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shards: shards[1].unlink(), "00002-of-.* is missing"),
        (lambda shards: truncate(shards[0]), "00001-of-.* is cut short"),
        (lambda shards: shutil.copy(shards[0], shards[1]), "which its index lists"),
        (lambda shards: shards[0].with_name("model.safetensors.index.json").unlink(), "index.json is missing"),
        (
            lambda shards: edit_json(shards[0].with_name("model.safetensors.index.json"), weight_map={"a": "../a"}),
            "outside",
        ),
        (lambda shards: shards[0].with_name("config.json").write_text('{"a": 1,}'), "config.json is malformed"),
        (lambda shards: edit_json(shards[0].with_name("config.json"), architectures=7), "malformed"),
    ],
)
def test_damage(tmp_path, damage, message):
    tiny_model().save_pretrained(tmp_path / "source", max_shard_size="20KB")
    damage(sorted((tmp_path / "source").glob("model-*")))
    with pytest.raises(DamagedCheckpointError, match=message):
        consolidate(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_config_as_windows_saves_it(tmp_path, encoding, in_place):
    model = tiny_model(comment="modèle")
    source = save_state(tmp_path / "mon modèle", model.state_dict(), model.config)
    text = json.dumps(read_config(source), indent=1, ensure_ascii=False)
    (source / "config.json").write_text(text, encoding, newline="\r\n")
    result = consolidate(f"{source}/", None if in_place else tmp_path / "sortie é")
    assert load(result).config.comment == "modèle"


@pytest.mark.parametrize("in_place", [False, True])
def test_side_files_with_a_bom(tmp_path, in_place):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    source = save_state(tmp_path / "source", model.state_dict(), model.config)
    tokenizer.chat_template = "é{{ messages[0].content }}"
    tokenizer.save_pretrained(source)
    model.generation_config.save_pretrained(source)
    names = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja")
    clean = {name: (source / name).read_bytes() for name in names}
    for name, content in clean.items():
        (source / name).write_bytes(content.decode().encode("utf-8-sig"))
    output = consolidate(source, None if in_place else tmp_path / "out").output
    assert {name: (output / name).read_bytes() for name in names} == clean


def test_a_home_folder_and_a_hub_cache_snapshot(tmp_path, monkeypatch):
    save_tiny(tmp_path / "blobs")
    (folder := tmp_path / "snapshots/abc").mkdir(parents=True)
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (folder / file.name).symlink_to(f"../../blobs/{file.rename(file.with_name(str(number))).name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert consolidate("~/snapshots/abc", "~/out").files == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    load(tmp_path / "out")


def test_a_link_to_an_unrelated_file_is_not_copied(tmp_path):
    save_tiny(tmp_path / "source")
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "source/vocab.txt").symlink_to(tmp_path / "secret")
    result = consolidate(tmp_path / "source", tmp_path / "out")
    assert "vocab.txt" not in result.files
    assert "Left out vocab.txt" in " ".join(result.notes)


def test_config_option_supplies_what_is_missing(tmp_path):
    model = save_tiny(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "source").mkdir()
    save_file(model.state_dict(), tmp_path / "source/model.safetensors")
    bare = consolidate(tmp_path / "source", tmp_path / "bare")
    assert bare.files == ["model.safetensors"]
    assert "--config" in bare.notes[0]
    consolidate(tmp_path / "source", tmp_path / "out", config=tmp_path / "base/config.json")
    assert snapshot(tmp_path / "out").keys() == snapshot(tmp_path / "base").keys()


def test_custom_code_travels_but_is_not_run(tmp_path):
    save_tiny(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", auto_map={"AutoModel": "modeling_x.X", "AutoConfig": "../outside.C"})
    for name, code in {"modeling_x": "from .layers import L\nraise SystemExit", "layers": "", "train": ""}.items():
        (tmp_path / f"source/{name}.py").write_text(code)
    files = consolidate(tmp_path / "source", tmp_path / "out").files
    assert [name for name in files if name.endswith(".py")] == ["layers.py", "modeling_x.py"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: "_fsdp_wrapped_module." + name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
        lambda name: f"policy.net.{name}",
    ],
)
def test_wrappers_are_stripped(tmp_path, wrap):
    model = tiny_model()
    save_state(tmp_path / "source", {wrap(name): tensor for name, tensor in model.state_dict().items()}, model.config)
    assert_same_tensors(tensors_in(consolidate(tmp_path / "source", tmp_path / "out").output), model.state_dict())


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module."])
def test_names_that_collide(tmp_path, wrapper):
    model = tiny_model()
    save_state(tmp_path, model.state_dict() | {wrapper + HEAD: torch.zeros(1)}, model.config)
    with pytest.raises(DamagedCheckpointError, match=f"would be written as {HEAD}"):
        consolidate(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("stored", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD)])
def test_tied_weights_are_written_once(tmp_path, stored):
    model = save_tiny(tmp_path / "expected", tie_word_embeddings=True)
    state = {
        name: t.clone() for name, t in model.state_dict().items() if name in stored or name not in (EMBEDDING, HEAD)
    }
    consolidate(save_state(tmp_path / "source", state, model.config), tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_tied_pair_that_diverged_is_untied(tmp_path, family):
    model = tiny_model(family, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state[HEAD][-1, -1] += 1
    result = consolidate(save_state(tmp_path / "source", state, model.config), tmp_path / "out")
    assert "untied" in " ".join(result.notes)
    assert_same_tensors(load(tmp_path / "out").state_dict(), state)


@pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="only transformers 5 trains under other names than it saves")
@pytest.mark.parametrize("family", [*EXPERT_NAMES, "gpt_neox"])
def test_names_are_those_of_save_pretrained(tmp_path, family):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    small = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)
    small |= dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"), 16
    )
    small |= dict.fromkeys(
        ("first_k_dense_replace", "num_dense_layers", "n_shared_experts", "n_group", "topk_group"), 1
    )
    small |= {"head_dim": 8, "num_key_value_heads": 4, "layer_types": ["full_attention"] * 2}
    settings = {
        key: value for key, value in small.items() if key in defaults and (key != "layer_types" or "lfm2" in family)
    }
    model = save_tiny(tmp_path / "expected", family, **settings)
    consolidate(save_state(tmp_path / "source", model.state_dict(), model.config), tmp_path / "out")
    assert model.state_dict().keys() != tensors_in(tmp_path / "out").keys()
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("spelling", "dtype"), [("BF16", torch.bfloat16), ("half", torch.float16), (torch.float16, torch.float16)]
)
def test_dtype_casts_floats_and_updates_the_config(tmp_path, spelling, dtype):
    model = tiny_model(dtype=torch.float32)
    kept = {"steps": torch.tensor([1 << 40]), "gate.e_score_correction_bias": torch.rand(4)}
    consolidate(
        save_state(tmp_path / "source", model.state_dict() | kept, model.config), tmp_path / "out", dtype=spelling
    )
    assert_same_tensors(
        tensors_in(tmp_path / "out"), {name: t.to(dtype) for name, t in model.state_dict().items()} | kept
    )
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == dtype


@pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="the table follows transformers 5")
@pytest.mark.parametrize(
    ("table", "attribute"),
    [(KEPT_IN_FLOAT32, "_keep_in_fp32_modules_strict"), (KEPT_FROM_FLOAT16, "_keep_in_fp32_modules")],
)
def test_what_stays_float32_is_what_transformers_keeps(table, attribute):
    for family, kept in table.items():
        module = transformers.CONFIG_MAPPING[family].__module__.replace(".configuration_", ".modeling_")
        classes = vars(import_module(module)).values()
        theirs = {name for each in classes if isinstance(each, type) for name in vars(each).get(attribute) or ()}
        assert set(kept) == theirs - {"e_score_correction_bias"}, family


def test_an_overflowing_cast_leaves_nothing(tmp_path):
    model = tiny_model(dtype=torch.float32)
    model.model.norm.weight.data[3] = 1e5
    with pytest.raises(OptionError, match=r"model\.norm\.weight has values too large for float16"):
        consolidate(save_state(tmp_path / "source", model.state_dict(), model.config), tmp_path / "out", dtype="fp16")
    assert not (tmp_path / "out").exists()


def test_the_config_follows_the_stored_dtype(tmp_path):
    model = save_tiny(tmp_path / "source", dtype=torch.float32)
    edit_json(tmp_path / "source/config.json", dtype="bfloat16")
    assert torch.equal(logits(load(consolidate(tmp_path / "source", tmp_path / "out"))), logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "--dtype must be"),
        ({"format": "onnx"}, "safetensors, pytorch"),
        ({"max_shard_size": "big"}, "such as 5GB"),
        ({"workers": 0}, "--workers must be"),
        ({"overwrite": "no"}, "true or false"),
        ({"overwrit": True}, "Did you mean 'overwrite'"),
        ({"merge_lora": True}, "no LoRA adapter"),
    ],
)
def test_bad_options(tmp_path, options, message):
    save_tiny(tmp_path)
    with pytest.raises(OptionError, match=message):
        consolidate(tmp_path, tmp_path / "out", **options)


def test_wrong_folders(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="does not exist"):
        consolidate(tmp_path / "absent")
    save_tiny(tmp_path / "run/checkpoint-5")
    with pytest.raises(CheckpointNotFoundError, match="It is a run: name a step, such as checkpoint-5"):
        consolidate(tmp_path / "run")
    with pytest.raises(CheckpointNotFoundError, match=r"one of its folders \(run\)"):
        consolidate(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_config_or_an_index_stands_for_its_folder(tmp_path, name):
    tiny_model().save_pretrained(tmp_path / "source", max_shard_size="20KB")
    result = consolidate(tmp_path / "source" / name, tmp_path / "out")
    assert_same_tensors(load(result).state_dict(), tensors_in(tmp_path / "source"))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.BIN"])
def test_a_weights_file_as_output(tmp_path, name):
    save_tiny(tmp_path / "source")
    with pytest.raises(OptionError, match="OUTPUT must be a folder"):
        consolidate(tmp_path / "source", tmp_path / "out" / name)


def test_a_training_state_under_the_usual_name(tmp_path):
    model = tiny_model()
    save_state(tmp_path / "source", {"state_dict": model.state_dict(), "epoch": 3}, model.config)
    assert_same_tensors(load(consolidate(tmp_path / "source", tmp_path / "out")).state_dict(), model.state_dict())


def test_accelerate_saved_two_models(tmp_path):
    save_tiny(tmp_path / "source")
    save_file(second := tiny_model(seed=1).state_dict(), tmp_path / "source/model_1.safetensors")
    with pytest.raises(OptionError, match=r"\(model, model_1\). Choose one with --weights"):
        consolidate(tmp_path / "source", tmp_path / "out")
    assert_same_tensors(
        load(consolidate(tmp_path / "source", tmp_path / "out", weights="model_1")).state_dict(), second
    )


@pytest.mark.parametrize("kind", ["checkpoint", "expected"])
def test_weights_option_is_never_ignored(case, tmp_path, kind):
    with pytest.raises(OptionError, match="--weights"):
        consolidate(case("neuron/llama-tp2-plain") / kind, tmp_path / "out", weights="ema")


def test_any_failing_look_at_a_folder_is_one_of_our_errors(tmp_path):
    save_tiny(tmp_path / "source")
    with pytest.raises(CheckpointError, match="File name too long"):
        consolidate(tmp_path / "source", tmp_path / ("x" * 300 + ".gguf"))

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from optimum_ckpt import CheckpointError, consolidate, quantize, verify
from optimum_ckpt.quantization.gguf import KINDS, from_gguf

from .support.lazy import lazy, to_torch
from .support.llama_cpp import (
    AWKWARD_TEXT,
    SPLITTERS,
    VOCABULARY,
    byte_level_tokenizer,
    converted_from_sentencepiece,
    ids_and_last_logits,
    needs_llama_cpp,
    run,
    sentencepiece_model,
    token_ids,
)
from .support.models import load, relative_error, tiny_model
from .support.outputs import edit_json, read_config, tensors_in

gguf = pytest.importorskip("gguf")

from optimum_ckpt.quantization.gguf.blocks import decoded, encoded  # noqa: E402

Type = gguf.GGMLQuantizationType
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The value of an object, such as a list or a dictionary, can change; its identity and its type never do."
WIDE = {"hidden_size": 256, "intermediate_size": 512}  # ternary blocks hold 256 weights
DOWN = "model.layers.1.mlp.down_proj.weight"
ONLINE = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def save(folder, family="llama", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
    tiny_model(family, **sizes | changes).save_pretrained(folder)
    byte_level_tokenizer("qwen2").save_pretrained(folder)
    return folder


def write(source, kind="bf16", **options):
    output = source.with_name(f"{source.name}-{kind}.gguf")
    if dtype := {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}.get(kind):
        return consolidate(source, output, dtype=dtype, **options)
    return quantize(source, output, scheme=kind, **options)


def edit_tensors(folder, changes):
    tensors = {name: tensor for name, tensor in (tensors_in(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def metadata(result):
    return {key: field.contents() for key, field in gguf.GGUFReader(result.output).fields.items()}


def types_in(result):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result.output).tensors}


def logit_error(result, source):
    ids, logits = ids_and_last_logits(result, PROMPT)
    assert ids == transformers.AutoTokenizer.from_pretrained(source)(PROMPT).input_ids
    with torch.no_grad():
        return relative_error(logits, load(source, dtype=torch.float32)(torch.tensor([ids])).logits[0, -1])


def assert_refused(source, message, kind="bf16", **options):
    with pytest.raises(CheckpointError, match=message):
        write(source, kind, **options)
    assert [path.name for path in source.parent.iterdir()] == [source.name]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gguf") / "llama"), save(tmp_path_factory.mktemp("gguf") / "wide", **WIDE)


@pytest.fixture
def llama(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "llama")


@pytest.fixture
def wide(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "wide")


@pytest.fixture
def untokenized(llama):
    for file in (*llama.glob("*token*"), llama / "generation_config.json"):
        file.unlink()
    return llama


# Blocks


def awkward_rows(seed, dtype):
    rng = np.random.default_rng(seed)
    signs, tiny = rng.choice([-1.0, 1.0], 512), torch.finfo(dtype).tiny
    rows = [
        rng.normal(0, 10.0 ** rng.integers(-6, 3), 512),
        np.zeros(512) * signs,
        signs * 0.37,  # every value is the largest
        rng.integers(0, 128, 512) * signs * tiny / 128,  # subnormal
        rng.integers(0, 128, 512) * signs * tiny,  # with a subnormal scale
        rng.normal(0, 1, 512) * (rng.random(512) < 0.03),
    ]
    for peak in (127, 8, 1):  # halves, at the scale of one in each type
        halves = rng.integers(0, 2 * peak + 1, 512) / 2 * signs
        halves[rng.integers(32) :: 32] = peak * signs[:16]
        nudges = rng.choice([0, 1 - 2.0**-24, 1], 512, p=[0.1, 0.3, 0.6])
        rows += [halves, halves * nudges]
    return torch.tensor(np.array(rows)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_blocks_equal_the_librarys(kind, dtype, seed):
    values, kind = awkward_rows(seed, dtype), Type[kind.upper()]
    with np.errstate(all="ignore"):
        expected = gguf.quantize(values.float().numpy(), kind)
    assert encoded(lazy(values), kind, "w").data.read().tobytes() == expected.tobytes()


@given(st.sampled_from([Type.Q8_0, Type.Q4_0, Type.TQ1_0, Type.TQ2_0]), st.data())
def test_any_box_of_blocks_or_their_values_can_be_read(kind, data):
    blocks = encoded(lazy(awkward_rows(0, torch.bfloat16)), kind, "w")
    for tensor in pickle.loads(pickle.dumps((blocks.data, decoded(blocks, "w")))):
        edges = [sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in tensor.shape]
        whole = tensor.read()[tuple(slice(*pair) for pair in edges)]
        assert np.array_equal(tensor.read(tuple(range(*pair) for pair in edges)), whole)


def test_a_matrix_of_many_pieces_equals_the_librarys():
    values = torch.randn(1100, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = gguf.quantize(values.float().numpy(), Type.Q4_0)
    assert np.array_equal(encoded(lazy(values), Type.Q4_0, "w").data.read(), expected)


# Files


@pytest.mark.parametrize(
    ("kind", "linear", "outer", "most_error"),
    [
        ("f32", "F32", "F32", 0),
        ("f16", "F16", "F16", 1e-6),
        ("bf16", "BF16", "BF16", 0),
        ("q8_0", "Q8_0", "Q8_0", 0.01),
        ("q4_0", "Q4_0", "Q8_0", 0.1),
        ("tq1_0", "TQ1_0", "F16", 0.6),
        ("tq2_0", "TQ2_0", "F16", 0.6),
    ],
)
def test_each_kind_reads_back(wide, kind, linear, outer, most_error):
    result = write(wide, kind)
    for name, found in types_in(result).items():
        assert found == ("F32" if "norm" in name else linear if name.startswith("blk") else outer), name
    assert gguf.LlamaFileType(metadata(result)["general.file_type"]).name.endswith(f"_{kind.upper()}")
    restored, source = from_gguf(result.output).tensors, tensors_in(wide)
    assert restored.keys() == source.keys()
    assert max(relative_error(to_torch(restored[name]), source[name]) for name in source) <= most_error


def test_the_container_is_what_the_library_would_write(llama, tmp_path):
    result = write(llama, "q8_0")
    reader, writer = gguf.GGUFReader(result.output), gguf.GGUFWriter(tmp_path / "copy.gguf", "llama")
    for key, field in list(reader.fields.items())[4:]:  # after the counts and the architecture
        writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert result.output.read_bytes() == (tmp_path / "copy.gguf").read_bytes()


def test_verify_compares_a_file_with_its_source(llama):
    result = verify(write(llama, "f32"), against=llama)
    assert result.ok
    assert result.layers


@settings(max_examples=1)
@given(st.randoms())
def test_a_damaged_file_is_refused_or_read(originals, random):
    path = write(originals[0], "q8_0", overwrite=True).output
    data, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for _ in range(20):
        path.write_bytes(data[: random.randrange(len(data))])
        with pytest.raises(CheckpointError):
            from_gguf(path)
    for position in (*range(0, 700, 5), *range(header - 700, header, 5)):
        path.write_bytes(data[:position] + b"\xf7" + data[position + 1 :])
        try:
            assert all(tensor.size for tensor in from_gguf(path).tensors.values())
        except CheckpointError as error:
            assert path.name in str(error)


def test_ignored_modules_and_misfits_are_float16(tmp_path):
    source = save(tmp_path / "model", intermediate_size=80, tie_word_embeddings=True)
    result = write(source, "q8_0", ignore=["lm_head", "layers.0.self_attn.v_proj"])
    wide = {name for name, kind in types_in(result).items() if kind == "F16"}
    assert wide == {f"{name}.weight" for name in ("token_embd", "blk.0.attn_v", "blk.0.ffn_down", "blk.1.ffn_down")}
    assert any("down_proj" in note for note in result.notes)


# llama.cpp's results


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rms_norm_eps": 1e-3}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        ("mistral", {"num_key_value_heads": 1}),
        ("qwen2", {}),
        ("qwen2", {"rope_scaling": YARN}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    ],
    ids=str,
)
def test_llama_cpp_computes_the_logits_of_transformers(tmp_path, family, changes):
    source = save(tmp_path / "model", family, **json.loads(json.dumps(changes)))
    assert logit_error(write(source, "f32"), source) < 1e-4


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "most_error"), [("f16", 0.002), ("bf16", 0.01), ("q8_0", 0.02), ("q4_0", 0.2)])
def test_llama_cpp_runs_each_kind(llama, kind, most_error):
    assert logit_error(write(llama, kind), llama) < most_error


@needs_llama_cpp
def test_llama_cpp_runs_smollm2(tmp_path):
    result = quantize(SMOLLM, tmp_path, scheme="q8_0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": AWKWARD_TEXT}], tokenize=False)
    assert token_ids(result.output, chat) == tokenizer(chat).input_ids
    assert logit_error(consolidate(SMOLLM, tmp_path / "bf16.gguf"), SMOLLM) < 0.02
    options = ["-n", 3, "--temp", 0, "-no-cnv", "-t", 1, "-c", 256]
    assert "Paris" in run("llama-completion", "-m", result.output, "-p", "The capital of France is", *options)


# BitNet


def as_autobitlinear(folder):
    """The other convention: the scale multiplies, and does so after the bias is added."""
    tensors, changes = tensors_in(folder), {}
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        changes[name] = 1 / tensors[name].float()
        if (bias := name.replace("weight_scale", "bias")) in tensors:
            changes[bias] = tensors[bias].float() * tensors[name].float()
    edit_tensors(folder, {name: t.float() for name, t in tensors.items() if t.is_floating_point()} | changes)
    quantization = read_config(folder)["quantization_config"] | {"linear_class": "autobitlinear"}
    edit_json(folder / "config.json", quantization_config=quantization, dtype="float32")


@pytest.mark.parametrize("kind", ["tq1_0", "tq2_0", "q8_0"])
def test_latent_and_packed_weights_give_the_same_file(wide, tmp_path, kind):
    edit_json(wide / "config.json", is_bitnet_config=True)
    packed = quantize(wide, tmp_path / "packed", scheme="bitnet").output
    expected = write(wide, kind).output.read_bytes()
    assert write(packed, kind).output.read_bytes() == expected
    as_autobitlinear(packed)
    assert write(packed, kind, overwrite=True).output.read_bytes() == expected


@needs_llama_cpp
@pytest.mark.parametrize(("form", "kind"), [("bitlinear", "tq1_0"), ("autobitlinear", "tq2_0"), ("online", "tq2_0")])
def test_llama_cpp_runs_bitnet_as_transformers_does(tmp_path, form, kind):
    source = save(tmp_path / "latent", attention_bias=True, **WIDE)
    if form == "online":
        skipped = {"modules_to_not_convert": ["lm_head", DOWN.removesuffix(".weight")]}
        edit_json(source / "config.json", quantization_config=ONLINE | skipped)
    else:
        source = quantize(source, tmp_path / "packed", scheme="bitnet", ignore=[DOWN]).output
    if form == "autobitlinear":
        as_autobitlinear(source)
    result = write(source, kind)
    assert types_in(result)["blk.1.ffn_down.weight"] == "F16"
    assert logit_error(result, source) < 0.05  # both round activations to int8, each in its own way


def test_ternarizing_an_unmarked_model_is_noted(wide):
    assert any("destroys" in note for note in write(wide, "tq2_0").notes)


# Tokenizers


@needs_llama_cpp
@pytest.mark.parametrize("rules", SPLITTERS)
def test_byte_level_ids_equal_those_of_transformers(untokenized, rules):
    byte_level_tokenizer(rules).save_pretrained(untokenized)
    result, text = write(untokenized), f"{AWKWARD_TEXT}<think>{PROMPT}<|stop|> {PROMPT}"
    assert metadata(result)["tokenizer.ggml.pre"] == rules.partition(",")[0]
    assert token_ids(result.output, text) == transformers.AutoTokenizer.from_pretrained(untokenized)(text).input_ids


@needs_llama_cpp
@pytest.mark.parametrize("form", ["model", "model without prefix", "legacy json", "json"])
def test_sentencepiece_ids_equal_the_tokenizers_own(untokenized, form):
    model = sentencepiece_model(add_dummy_prefix="without" not in form)
    processor = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=model)
    text = AWKWARD_TEXT + PROMPT + ("</s>More" if form == "legacy json" else "")
    if "json" in form:
        converted_from_sentencepiece(processor, legacy="legacy" in form).save_pretrained(untokenized)
        expected = transformers.AutoTokenizer.from_pretrained(untokenized)(text).input_ids
    else:
        (untokenized / "tokenizer.model").write_bytes(model)
        expected = processor.encode(text, add_bos=True)
    result = write(untokenized)
    assert token_ids(result.output, text) == expected
    assert any("space after each special token" in note for note in result.notes) == (form == "json")


def test_special_tokens_and_templates_are_carried_over(llama):
    added = {"637": {"content": "<end>", "special": True}, "700": {"content": "<late>", "special": True}}
    edit_json(llama / "tokenizer_config.json", chat_template="stale", added_tokens_decoder=added, pad_token="<end>")
    edit_json(llama / "generation_config.json", eos_token_id=[1, 637])
    edit_json(llama / "config.json", eos_token_id=1)
    (llama / "chat_template.jinja").write_text("{{ messages }}")
    (llama / "additional_chat_templates").mkdir()
    (llama / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    result = write(llama)
    found = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata(result).items()}
    assert [found[f"{role}_token_id"] for role in ("bos", "eos", "eom", "padding")] == [0, 1, 637, 637]
    assert (found["chat_template"], found["chat_template.tools"]) == ("{{ messages }}", "{{ tools }}")
    types = dict(zip(found["tokens"], map(gguf.TokenType, found["token_type"]), strict=True))
    kinds = [types[token].name for token in ("a", "<end>", "<think>", "[PAD639]")]
    assert (len(types), kinds) == (VOCABULARY, ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"])
    assert any("<late>" in note for note in result.notes)


def test_merges_may_be_strings(llama):
    expected, model = write(llama).output.read_bytes(), read_config(llama, "tokenizer.json")["model"]
    edit_json(llama / "tokenizer.json", model=model | {"merges": [" ".join(pair) for pair in model["merges"]]})
    assert write(llama, overwrite=True).output.read_bytes() == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}},
        {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_unknown_splitting_rules_must_be_named(llama, changes):
    edit_json(llama / "tokenizer.json", **changes)
    assert_refused(llama, "--pre-tokenizer")
    assert_refused(llama, "llama.cpp's names", pre_tokenizer="Llama 3")
    assert metadata(write(llama, pre_tokenizer="gpt-4o"))["tokenizer.ggml.pre"] == "gpt-4o"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}}}, "WordLevel"),
        ({"model": {"merges": [], "vocab": {"a": VOCABULARY}}}, "Name its own"),
        ({"model": 3}, "tokenizer.json is malformed"),
        ({"added_tokens": [{"id": 635, "content": "a"}]}, "two ids for 'a'"),
    ],
)
def test_unusable_tokenizers_are_refused(llama, changes, message):
    edit_json(llama / "tokenizer.json", **changes)
    assert_refused(llama, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unigram"}, "not a BPE model"),
        ({"byte_fallback": False}, "no byte fallback"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalizer"),
    ],
)
def test_unusable_sentencepiece_models_are_refused(untokenized, changes, message):
    (untokenized / "tokenizer.model").write_bytes(sentencepiece_model(**changes))
    assert_refused(untokenized, message)


def test_a_cut_sentencepiece_model_is_refused(untokenized):
    model = sentencepiece_model()
    for length in range(0, len(model), len(model) // 20):
        (untokenized / "tokenizer.model").write_bytes(model[:length])
        assert_refused(untokenized, "tokenizer.model is malformed")


def test_a_tokenizer_is_needed(untokenized):
    assert_refused(untokenized, "--config")


# Refusals


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "granite"}, "this one is granite"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "causal language models"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_scaling": {"rope_type": "linear"}}, "config.json is malformed"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5}}}, "per layer type"),
        ({"quantization_config": ONLINE | {"use_rms_norm": True}}, "use_rms_norm"),
        ({"intermediate_size": None}, "lacks intermediate_size"),
    ],
    ids=str,
)
def test_settings_that_llama_cpp_would_ignore_are_refused(llama, changes, message):
    edit_json(llama / "config.json", **changes)
    assert_refused(llama, message, "q8_0", dry_run=True)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bitnet", {}, "activation is relu2"),
        ("qwen3", {"attention_bias": True}, "no place for .*o_proj.bias"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}, "without its llama3"),
    ],
)
def test_models_that_llama_cpp_would_run_wrongly_are_refused(tmp_path, family, changes, message):
    assert_refused(save(tmp_path / "model", family, **changes), message, dry_run=True)


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("mistral", {"sliding_window": 128}, 128),
        ("mistral", {"sliding_window": None}, 512),
        ("qwen2", {"sliding_window": 128}, 512),
        ("qwen2", {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 1}, 128),
    ],
)
def test_a_sliding_window_limits_the_context(tmp_path, family, changes, context):
    result = write(save(tmp_path / "model", family, **changes))
    found = metadata(result)
    assert found[f"{found['general.architecture']}.context_length"] == context
    assert any("sliding window" in note for note in result.notes) == (context < 512)


def test_a_tensor_without_a_place_is_refused(llama):
    edit_tensors(llama, {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)})
    assert_refused(llama, "no place for model.layers.0.self_attn.q_norm.weight", dry_run=True)


def test_a_packed_model_with_a_gap_is_refused(wide, tmp_path):
    packed = quantize(wide, tmp_path / "folder/packed", scheme="bitnet").output
    edit_tensors(packed, {DOWN: None, f"{DOWN}_scale": None})
    assert_refused(packed, f"lacks {DOWN}", "tq2_0", dry_run=True)


def test_other_quantized_models_are_refused(wide, tmp_path):
    assert_refused(quantize(wide, tmp_path / "folder/fp8", scheme="fp8").output, "already quantized", "q8_0")


def test_a_model_too_narrow_for_the_blocks_is_refused(llama):
    assert_refused(llama, "No linear layer can be TQ2_0", "tq2_0", dry_run=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_values_that_are_not_finite_are_refused(wide, kind, value):
    weight = tensors_in(wide)[DOWN]
    weight[7, 41] = value
    edit_tensors(wide, {DOWN: weight})
    assert_refused(wide, f"{DOWN} holds NaN", kind)


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0", "tq2_0"])
def test_values_too_large_for_float16_are_refused(wide, kind):
    edit_tensors(wide, {DOWN: tensors_in(wide)[DOWN] * 1e9})
    assert_refused(wide, f"{DOWN} .* too large", kind)


def test_the_extra_is_named_where_it_is_missing(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused(llama, "the `gguf` extra")


def test_norms_keep_their_precision_in_a_16_bit_file(tmp_path):
    source = save(tmp_path / "llama", dtype=torch.float32)
    norm = to_torch(from_gguf(write(source, "f16").output).tensors["model.norm.weight"])
    assert torch.equal(norm, tensors_in(source)["model.norm.weight"])

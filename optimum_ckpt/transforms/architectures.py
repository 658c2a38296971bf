"""The tensors that a config calls for, in the common families. A test holds this to transformers' own classes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.boxes import Shape
from ..core.model import Model
from ..core.settings import count_setting

Shapes = Iterator[tuple[str, Shape]]

LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


@dataclass(frozen=True)
class Family:
    """Its functions raise KeyError where the config leaves a size to the class's default."""

    prefix: str  # of the base model, inside one with a head
    stack: str
    head: str
    outer: Callable[[Model], Shapes]
    layer: Callable[[Model, int], Shapes]


def layer_count(model: Model) -> int | None:
    counts = map(model.setting, LAYER_KEYS)
    return min((count for count in counts if type(count) is int), default=None)  # LongCat also counts half layers


def _size(model: Model, key: str) -> int:
    if not (size := count_setting(model, key)):
        raise KeyError(key)
    return size


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _layer_norm(name: str, width: int) -> Shapes:
    yield from ((f"{name}.{part}", (width,)) for part in ("weight", "bias"))


def _llama_outer(model: Model) -> Shapes:
    yield "embed_tokens.weight", (_size(model, "vocab_size"), _size(model, "hidden_size"))
    yield "norm.weight", (_size(model, "hidden_size"),)


def _llama_layer(model: Model, number: int) -> Shapes:
    kind, hidden = model.setting("model_type"), _size(model, "hidden_size")
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] if kind in ("gemma2", "gemma3_text") else []
    norms += ["self_attn.attn_sub_norm"] if kind == "bitnet" else []
    yield from ((f"{norm}.weight", (hidden,)) for norm in norms)
    yield from _llama_attention(model, kind, hidden)
    yield from _llama_feed_forward(model, kind, hidden, number)


def _llama_attention(model: Model, kind: str, hidden: int) -> Shapes:
    heads = _size(model, "num_attention_heads")
    has_own_head_size = model.setting("head_dim") or kind in ("qwen3", "gemma", "gemma2", "gemma3_text")
    head = _size(model, "head_dim") if has_own_head_size else hidden // heads
    kv_heads = (
        heads if kind == "llama" and not model.setting("num_key_value_heads") else _size(model, "num_key_value_heads")
    )
    bias = model.setting("attention_bias", False) and kind not in ("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe")
    qkv_bias = bias or kind == "qwen2" or (kind == "qwen2_moe" and model.setting("qkv_bias", True))
    widths = {"q": heads, "k": kv_heads, "v": kv_heads} if kind != "phi3" else {"qkv": heads + 2 * kv_heads}
    for role, width in widths.items():
        yield from _linear(f"self_attn.{role}_proj", width * head, hidden, qkv_bias)
    yield from _linear("self_attn.o_proj", hidden, heads * head, bias)
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield from ((f"self_attn.{role}_norm.weight", (head,)) for role in "qk")


def _llama_feed_forward(model: Model, kind: str, hidden: int, number: int) -> Shapes:
    def gated(module: str, inner: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Shapes:
        bias = model.setting("mlp_bias", False) and kind in ("llama", "granite", "smollm3")
        for name, shape in zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
            yield from _linear(f"{module}.{name}", *shape, bias)

    is_sparse = number not in model.setting("mlp_only_layers", []) and not (number + 1) % model.setting(
        "decoder_sparse_step", 1
    )
    if kind == "mixtral":
        yield from _linear("block_sparse_moe.gate", experts := _size(model, "num_local_experts"), hidden)
        for expert in range(experts):
            yield from gated(
                f"block_sparse_moe.experts.{expert}", _size(model, "intermediate_size"), ("w1", "w3", "w2")
            )
    elif kind in ("qwen2_moe", "qwen3_moe") and is_sparse:
        experts = _size(model, "num_experts" if model.setting("num_experts") is not None else "num_local_experts")
        yield from _linear("mlp.gate", experts, hidden)
        for expert in range(experts):
            yield from gated(f"mlp.experts.{expert}", _size(model, "moe_intermediate_size"))
        if kind == "qwen2_moe":
            yield from gated("mlp.shared_expert", _size(model, "shared_expert_intermediate_size"))
            yield from _linear("mlp.shared_expert_gate", 1, hidden)
    elif kind == "phi3":
        yield from _linear("mlp.gate_up_proj", 2 * _size(model, "intermediate_size"), hidden)
        yield from _linear("mlp.down_proj", hidden, _size(model, "intermediate_size"))
    else:
        yield from gated("mlp", _size(model, "intermediate_size"))
    if kind == "bitnet":
        yield "mlp.ffn_sub_norm.weight", (_size(model, "intermediate_size"),)


def _gpt2_outer(model: Model) -> Shapes:
    yield "wte.weight", (_size(model, "vocab_size"), _size(model, "n_embd"))
    yield "wpe.weight", (_size(model, "n_positions"), _size(model, "n_embd"))
    yield from _layer_norm("ln_f", _size(model, "n_embd"))


def _gpt2_layer(model: Model, number: int) -> Shapes:
    hidden = _size(model, "n_embd")
    inner = count_setting(model, "n_inner") or 4 * hidden
    yield from (*_layer_norm("ln_1", hidden), *_layer_norm("ln_2", hidden))
    convolutions = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
    for name, shape in (convolutions | {"mlp.c_fc": (hidden, inner), "mlp.c_proj": (inner, hidden)}).items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[1:]))


def _neox_outer(model: Model) -> Shapes:
    yield "embed_in.weight", (_size(model, "vocab_size"), _size(model, "hidden_size"))
    yield from _layer_norm("final_layer_norm", _size(model, "hidden_size"))


def _neox_layer(model: Model, number: int) -> Shapes:
    hidden, inner = _size(model, "hidden_size"), _size(model, "intermediate_size")
    yield from (*_layer_norm("input_layernorm", hidden), *_layer_norm("post_attention_layernorm", hidden))
    yield from _linear("attention.query_key_value", 3 * hidden, hidden, model.setting("attention_bias", True))
    yield from _linear("attention.dense", hidden, hidden, model.setting("attention_bias", True))
    yield from _linear("mlp.dense_h_to_4h", inner, hidden, bias=True)
    yield from _linear("mlp.dense_4h_to_h", hidden, inner, bias=True)


_LLAMA_LIKE = (
    "llama mistral mixtral granite smollm3 bitnet phi3 qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text"
)
FAMILIES = {
    **dict.fromkeys(_LLAMA_LIKE.split(), Family("model.", "layers", "lm_head.weight", _llama_outer, _llama_layer)),
    "gpt2": Family("transformer.", "h", "lm_head.weight", _gpt2_outer, _gpt2_layer),
    "gpt_neox": Family("gpt_neox.", "layers", "embed_out.weight", _neox_outer, _neox_layer),
}

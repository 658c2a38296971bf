"""What cannot be quantized."""

from ..core.errors import UnsupportedCheckpointError
from ..core.model import Model
from .selection import model_types

_PER_ROW = ("fp8", "w8a8")
_UNPACKED = (*_PER_ROW, "fp8-block")
# The only schemes in which transformers loads these families. Each was found by loading a tiny model of it.
_LIMITS = {
    # Their layers are renamed on loading, or are no nn.Linear.
    "axk2 cosmos3_edge cosmos3_omni deepseek_v4 ergo hy_v4 ibert jina_embeddings_v3": (),
    # Their layers are split or joined on loading, which only a scale per row survives.
    "gte hrm_text minimax_m3_vl nomic_bert param2moe sarvam_moe switch_transformers": _PER_ROW,
    # Their initialization reads `.weight`, which a packed layer lacks.
    "recurrent_gemma rwkv": _UNPACKED,
    "falcon gpt_bigcode longt5 modernbert modernbert-decoder mt5 nanochat neomme t5 umt5": (*_UNPACKED, "bitnet"),
    # Dense tensors that are rearranged on loading get lost beside quantized ones.
    "glm5_next kimi_linear": (*_UNPACKED, "bitnet"),
    "olmo_hybrid ovis2_5": ("fp8", "fp8-block", "bitnet"),
    "qianfan_ocr": ("bitnet",),
    # transformers 4 saves a dense layer under a garbled name.
    "gemma3n_text": (*_UNPACKED, "w8a16", "w4a16"),
}
LOADABLE = {family: schemes for families, schemes in _LIMITS.items() for family in families.split()}


def already_quantized() -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        "The model is already quantized. Start from the checkpoint that it was made from."
    )


def require_loadable(model: Model, scheme: str) -> None:
    for family in model_types(model):
        if family in LOADABLE and scheme not in LOADABLE[family]:
            others = " or ".join(other for other in LOADABLE[family] if other != "bitnet")
            advice = f"Use --scheme {others}." if others else "Consolidate it without a scheme."
            raise UnsupportedCheckpointError(f"transformers could not load a {family} model in {scheme}. {advice}")

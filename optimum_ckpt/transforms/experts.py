"""transformers 5 trains a layer's experts as two stacked parameters, and saves them one by one.

A test holds this table to transformers' own. A family that is not in it keeps its stacked names, which the
transformers that trained it also loads.
"""

import re
from dataclasses import dataclass

from ..core.errors import DamagedCheckpointError
from ..core.model import Model
from ..core.tensors import LazyTensor
from .names import renamed

STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class ExpertNames:
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    renames: tuple[tuple[str, str], ...] = ()  # in memory, on disk; applied in order


_NUMBERED = ("w1", "w3", "w2")
_SPARSE_BLOCK = (".mlp.", ".block_sparse_moe.")
_USUAL = (
    "qwen2_moe qwen3_moe qwen3_next deepseek_v2 deepseek_v3 deepseek_v32 dots1 glm4_moe glm4_moe_lite "
    "hunyuan_v1_moe olmoe flex_olmo jamba glm_moe_dsa solar_open mellum cohere2_moe afmoe qwen3_5_moe_text"
)
EXPERT_NAMES = {
    **dict.fromkeys(_USUAL.split(), ExpertNames()),
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), ExpertNames(*_NUMBERED, (_SPARSE_BLOCK,))),
    "phimoe": ExpertNames(*_NUMBERED, ((".router.weight", ".gate.weight"), _SPARSE_BLOCK)),
    "lfm2_moe": ExpertNames(*_NUMBERED),
    "ernie4_5_moe": ExpertNames(renames=((".gate.moe_statics.", ".moe_statics."),)),
}


def on_disk_name(name: str, names: ExpertNames) -> str:
    for in_memory, on_disk in names.renames:
        name = name.replace(in_memory, on_disk)
    return name


def split_experts(model: Model) -> Model:
    names = EXPERT_NAMES.get(model.setting("model_type"))
    if names is None or model.setting("quantization_config", {}).get("quant_method", "bitnet") != "bitnet":
        return model
    tensors: dict[str, LazyTensor] = {}
    for name, tensor in model.tensors.items():
        if not (match := STACKED.fullmatch(name)):
            tensors[name] = tensor
            continue
        linears = (names.down,) if match[2] == "down_proj" else (names.gate, names.up)
        if len(tensor.shape) != 3 or tensor.shape[1] % len(linears):
            raise DamagedCheckpointError(f"{name} has shape {list(tensor.shape)}, which is not a stack of experts.")
        for number, expert in enumerate(tensor.unbind()):
            for linear, weight in zip(linears, expert.chunk(len(linears)), strict=True):
                if (own := f"{match[1]}.{number}.{linear}.weight") in model.tensors:
                    raise DamagedCheckpointError(f"Both {name} and {own} hold that expert.")
                tensors[own] = weight
    return renamed(model.with_tensors(tensors), lambda name: on_disk_name(name, names))

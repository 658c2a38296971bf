"""Takes PEFT adapters out of a training checkpoint, which names their tensors as the live model does."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from ...core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, some
from ...core.model import DEFAULT_ADAPTER, Config, Model, Tensors
from ...core.tensors import LazyTensor
from ..architectures import layer_count
from ..completeness import LAYER
from ..names import renamed
from ..ties import HEADS

PEFT_PREFIX = "base_model.model."
# In memory the adapter's name follows the kind. On disk it is left out.
ADAPTER_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<kind>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta"
    r"|modules_to_save)(?:\.(?!(?:weight|bias)$)(?P<adapter>[^./]+))?(?P<tail>\..+)?"
)
FROZEN_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
DOWN_PROJECTION = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
AMBIGUOUS = re.compile(r"\.(c_proj|dense|\d+)$|language_model|vision|visual|expert")


def has_lora(tensors: Tensors) -> bool:
    """PEFT's layers, that is. A model's own LoRA-like layers are ordinary weights."""
    is_peft = any(name.startswith(PEFT_PREFIX) or ".base_layer." in name or ".default." in name for name in tensors)
    return is_peft and any(".lora_A." in name or ".lora_embedding_A" in name for name in tensors)


def separate_adapters(model: Model) -> tuple[Model, dict[str, dict[str, LazyTensor]]]:
    """The frozen model, if the checkpoint holds it, and the tensors of each adapter under their on-disk names."""
    model = renamed(model, lambda name: name.removeprefix(PEFT_PREFIX))
    adapters: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    rest, adapted = {}, set()
    for name, tensor in model.tensors.items():
        if not (match := ADAPTER_TENSOR.fullmatch(name)):
            rest[name] = tensor
            continue
        module, kind, adapter, tail = match.groups("")
        parts = {"modules_to_save": tail, "lora_magnitude_vector": f".{kind}"}.get(kind, f".{kind}{tail}")
        adapters[adapter or DEFAULT_ADAPTER][PEFT_PREFIX + module + parts] = tensor
        adapted |= {module} if kind == "lora_A" and not module.endswith(HEADS) else set()

    wrapped = {
        name.partition(".base_layer.")[0]
        for name in rest
        if ".base_layer." in name and name.endswith(("weight", "proj"))
    }
    if adapted and {module.removesuffix(".base_layer") for module in adapted} <= wrapped:
        return model.with_tensors(rest), dict(adapters)
    # The frozen weights were left out, so whatever else is here was trained or saved for the adapter.
    extras = {PEFT_PREFIX + name: tensor for name, tensor in rest.items() if ".original_module." not in name}
    return model.with_tensors({}), {name: extras | tensors for name, tensors in adapters.items()}


def unwrapped_base(frozen: Model) -> Model:
    return renamed(frozen, lambda name: FROZEN_WRAPPER.sub("", name))


def as_adapter(tensors: Tensors, frozen: Model, saved: Config) -> Model:
    """The adapter with its config: what the trainer `saved`, completed from the tensors. Alpha may still be missing."""
    if "peft_type" not in saved:
        note = "No adapter_config.json was saved, so one was made from the tensors. It assumes plain alpha / r scaling."
        return Model(tensors, _inferred_config(tensors, frozen) | dict(saved), notes=(note,))
    targets = {match[1].removeprefix(PEFT_PREFIX) for name in tensors if (match := DOWN_PROJECTION.fullmatch(name))}
    trained_biases = {
        PEFT_PREFIX + name: tensor
        for name, tensor in frozen.tensors.items()
        if name.endswith(".bias") and ".original_module." not in name
        if saved.get("bias") == "all"
        or (saved.get("bias") == "lora_only" and name.removesuffix(".base_layer.bias") in targets)
    }
    return Model({**trained_biases, **tensors}, saved)


def with_alpha(adapter: Model, alpha: float | None) -> Model:
    saved = adapter.setting("lora_alpha")
    if adapter.setting("peft_type") != "LORA" or (saved and alpha in (None, saved)):
        return adapter
    if alpha is None:
        raise OptionError("The checkpoint is a LoRA adapter, but does not record its alpha. Pass --lora-alpha.")
    adapter = adapter.with_settings(lora_alpha=int(alpha) if alpha == int(alpha) else alpha)
    return adapter.noting(f"--lora-alpha {alpha:g} replaces the saved alpha of {saved}.") if saved else adapter


def check_pairs(adapter: Model) -> None:
    for name, down in adapter.tensors.items():
        if match := re.fullmatch(r"(.+\.lora_(?:embedding_)?)([AB])(\.weight)?", name):
            other = match[1] + {"A": "B", "B": "A"}[match[2]] + (match[3] or "")
            if other not in adapter.tensors:
                raise DamagedCheckpointError(f"The adapter has {name} but lacks {other}.")
            if not down.size or (match[2] == "A" and down.shape[:1] != adapter.tensors[other].shape[1:2]):
                raise DamagedCheckpointError(
                    f"{name} has shape {list(down.shape)}, which is empty or does not fit {other}. "
                    "Was it saved from one rank of a sharded model?"
                )


def _inferred_config(tensors: Tensors, frozen: Model) -> dict[str, Any]:
    names = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}
    ranks = {match[1]: tensor.shape[0] for name, tensor in names.items() if (match := DOWN_PROJECTION.fullmatch(name))}
    if unclear := [name for name in names if re.search(r"\.experts(\.base_layer)?\.lora_|trainable_tokens", name)]:
        raise UnsupportedCheckpointError(
            f"The settings of {some(unclear, 1)} do not follow from the tensors. "
            "Put the run's adapter_config.json into the checkpoint folder."
        )
    rank = Counter(ranks.values()).most_common(1)[0][0]
    whole = {
        name.removesuffix(".weight")
        for name in names
        if name.endswith(".weight") and not re.search(r"\.(lora_|base_layer)", name)
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if frozen.is_causal else None,
        "base_model_name_or_path": frozen.setting("_name_or_path") or None,
        "r": rank,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        **_targets(ranks, layer_count(frozen)),
        "modules_to_save": sorted(whole) or None,
        "use_dora": any(name.endswith("lora_magnitude_vector") for name in names),
        "lora_bias": any(name.endswith("lora_B.bias") for name in names),
        "inference_mode": True,
    }


def _targets(modules: Collection[str], layer_count: int | None) -> dict[str, Any]:
    """Last components, as people write them, where the adapted layers are all alike. Otherwise full paths."""
    places = {module: (m[1], int(m[2]), module[m.end() :]) for module in modules if (m := LAYER.match(module))}
    stacks, layers, inner = ({place[part] for place in places.values()} for part in range(3))
    # One last component names several modules in a layer of GPT-2 and BERT, and in the towers of a multimodal model.
    is_ambiguous = any(AMBIGUOUS.search(module) for module in places)
    if is_ambiguous or len(stacks) != 1 or len(places) != len(layers) * len(inner):
        return {"target_modules": sorted(modules)}
    targets = {"target_modules": sorted({name.rpartition(".")[2] if name in places else name for name in modules})}
    if len(layers) == layer_count:
        return targets
    return targets | {"layers_to_transform": sorted(layers), "layers_pattern": str(*stacks).rpartition(".")[2]}

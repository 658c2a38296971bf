"""Refuses a merge that would look finished and be wrong: half an adapter, or one without effect."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...core import boxes
from ...core.compare import identical
from ...core.dtypes import FLOAT32, FLOATS
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model, Tensors
from ...core.numeric import cast
from ..architectures import layer_count
from ..completeness import LAYER
from .low_rank import Update
from .parts import Parts
from .settings import Settings
from .targets import Targets

SAMPLED_WEIGHTS = 16
SAMPLE_SIZE = 1 << 14
LEAST_SURVIVING_SHARE = 0.1


def require_dense(base: Model) -> None:
    codes = [
        name
        for name, tensor in base.tensors.items()
        if name.endswith((".weight", ".qweight", ".weight_packed", "_proj_blocks")) and tensor.dtype not in FLOATS
    ]
    if base.is_packed or codes:
        how = base.setting("quantization_config", {}).get("quant_method") or some(codes, 1) or "quantization_config"
        raise UnsupportedCheckpointError(
            f"The base model is quantized ({how}). Pass the model that it was made from as --base-model."
        )


def require_whole(base: Model, parts: Parts, saved: Collection[str], targets: Targets, settings: Settings) -> None:
    """PEFT would load a lost layer or pipeline stage as untrained, with a warning."""
    adapted = {factors.module for factors in parts.factors}
    kinds = {(match[1], module[match.end() :]) for module in adapted if (match := LAYER.match(module))}
    layers = range(min(layer_count(base) or 0, len(base.tensors)))
    absent = [
        module
        for stack, inner in sorted(kinds)
        for number in layers
        if (module := f"{stack}.{number}.{inner}") not in adapted
        if targets.find(f"{module}.weight") and settings.is_target(module)
    ]
    for entry in settings.get("modules_to_save", []):
        held = [name for name in base.tensors if f".{entry}." in f".{name}"]
        absent += [] if any(name in saved for name in held) else held
    if absent:
        raise DamagedCheckpointError(
            f"The adapter lacks {some(absent)}, which its config calls for. "
            "A shard is missing, or the base is another model."
        )


def lost_bias_notes(parts: Parts, saved: Collection[str], targets: Targets, settings: Settings) -> list[str]:
    """PEFT 0.17 trains the biases of `lora_only` and does not save them. No better merge is possible."""
    biases = [targets.find(f"{factors.module}.bias") for factors in parts.factors]
    lost = [name for name in biases if name and name not in saved]
    if settings.get("bias", "none") == "none" or not lost:
        return []
    return [f"The adapter trained biases but does not hold {some(lost, 2)}, so the base's are used."]


def noting_effect(merged: Model, before: Tensors, changed: Tensors, updates: Mapping[str, list[Update]]) -> Model:
    """Reads only as far as the first difference."""
    is_untrained = all(_is_zero(update) for own in updates.values() for update in own)
    # Untrained DoRA still moves weights by a rounding error, which must not count.
    names = [name for name in changed if not (is_untrained and name in updates)]
    if all(name in before and identical(changed[name], before[name]) for name in names):
        if is_untrained:
            raise DamagedCheckpointError(
                "The merged model would equal its base: every LoRA product is zero, as before the first step. "
                "Try a later step."
            )
        raise UnsupportedCheckpointError(
            f"The merged model would equal its base: the update is lost in rounding to {changed[names[0]].dtype}. "
            "Try --dtype float32, or a later step."
        )
    if is_untrained:
        return merged.noting(f"Every LoRA product is zero, so the model differs from its base only in {some(names)}.")
    if (share := _surviving_share(changed, updates)) < LEAST_SURVIVING_SHARE:
        return merged.noting(
            f"The update is so small that rounding undoes it in {1 - share:.0%} of the weights sampled. "
            "--dtype float32 keeps it."
        )
    return merged


def _is_zero(update: Update) -> bool:
    factors = (update.left, update.right)
    return not update.scale or any(not any(side.read(box).any() for box in side.pieces()) for side in factors)


def _surviving_share(weights: Tensors, updates: Mapping[str, list[Update]]) -> float:
    """Of the values that an update of this size moves in float32, those that it still moves after rounding."""
    moved = kept = 0
    for name in list(updates)[:: -(-len(updates) // SAMPLED_WEIGHTS)]:
        weight, update = weights[name].chunk(len(updates[name]))[0], replace(updates[name][0], magnitude=None)
        box = next(boxes.split(boxes.whole(weight.shape), SAMPLE_SIZE))
        moved += (update.applied(weight, FLOAT32).read(box) != cast(weight, FLOAT32, name).read(box)).sum()
        kept += (update.applied(weight, weight.dtype).read(box) != weight.read(box)).sum()
    return kept / moved if moved else 1.0

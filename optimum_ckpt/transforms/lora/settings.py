"""What adapter_config.json says about a merge. Modules are named as in the adapter."""

import math
import re
from typing import Any

from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model
from .patterns import Patterns

# Initialisations that leave the base alone. The others (PiSSA, OLoRA, LoftQ, CorDA, LoRA-GA...) subtract from it.
PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
UNMERGEABLE = {
    "alora_invocation_tokens": "the adapter acts only after those tokens",
    "arrow_config": "the adapter is chosen token by token",
    "kasa_config": "the base was truncated for training",
    "layer_replication": "the adapter belongs to a deeper model than the base",
    "use_bdlora": "the factors are block-diagonal",
    "use_qalora": "the adapter acts on pooled inputs",
    "velora_config": "the adapter holds more than its factors",
    "monteclora_config": "the adapter holds more than its factors",
}
UNDERSTOOD = (
    "alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config "
    "exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config "
    "lora_alpha lora_bias lora_dropout lora_ga_config megatron_config megatron_core modules_to_save peft_type "
    "peft_version qalora_group_size r rank_pattern revision runtime_config target_modules target_parameters task_type "
    "trainable_token_indices use_dora use_rslora"
)


class Settings:
    """Making it refuses whatever a plain merge would get wrong."""

    def __init__(self, adapter: Model) -> None:
        self.get = adapter.setting
        self._patterns = Patterns()
        if str(method := self.get("peft_type")).strip().upper() != "LORA":
            raise UnsupportedCheckpointError(f"The adapter's peft_type is {method}, and only LORA can be merged.")
        for key, reason in UNMERGEABLE.items():
            if self.get(key):
                raise UnsupportedCheckpointError(f"An adapter with {key} cannot be merged here: {reason}.")
        if str(start := self.get("init_lora_weights", True)).lower() not in PLAIN_INITIALISATIONS:
            raise UnsupportedCheckpointError(
                f"The adapter's init_lora_weights is {start!r}, so it was trained on altered base weights. Save it "
                "with PEFT's path_initial_model_for_weight_conversion, or, if the base holds those altered weights, "
                "set init_lora_weights to true."
            )
        unknown = [key for key, value in (adapter.config or {}).items() if value and key not in UNDERSTOOD.split()]
        self.notes = [f"Ignored the unknown adapter setting {some(unknown)}."] if unknown else []

    @property
    def peft_version(self) -> tuple[int, int] | None:
        match = re.match(r"(\d+)\.(\d+)", str(self.get("peft_version")))
        return (int(match[1]), int(match[2])) if match else None

    def scale(self, target: str, rank: int) -> float:
        """`rank` is that of the tensors. If the config disagrees, it is another run's, and so is its alpha."""
        if (declared := self._patterned("rank_pattern", "r", target)) != rank:
            raise DamagedCheckpointError(f"{target} has rank {rank}, but adapter_config.json gives it {declared!r}.")
        alpha = self._patterned("alpha_pattern", "lora_alpha", target)
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise DamagedCheckpointError(f"adapter_config.json gives {target} the alpha {alpha!r}, which is no number.")
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def is_target(self, module: str) -> bool:
        """Whether PEFT certainly adapted `module`, if the model has it."""
        if self.get("layers_to_transform", []) != [] or self.is_saved_whole(module):
            return False
        return self._lists("target_modules", module) and not self._lists("exclude_modules", module)

    def is_saved_whole(self, name: str) -> bool:
        """Whether `modules_to_save` holds the tensor or module `name`."""
        return any(f"{entry}." in f"{name}." for entry in self.get("modules_to_save", []))

    def parameters(self, module: str) -> list[str]:
        """The attributes of `module` that `target_parameters` would select."""
        entries = self.get("target_parameters", [])
        leaves = {entry.rpartition(".")[2] for entry in entries}
        return sorted(leaf for leaf in leaves if self._lists("target_parameters", f"{module}.{leaf}"))

    def token_indices(self, module: str) -> list[int]:
        indices = self.get("trainable_token_indices", [])
        if isinstance(indices, dict):
            return next((own for entry, own in indices.items() if module.endswith(entry)), [])
        return indices

    def _lists(self, key: str, name: str) -> bool:
        entries = self.get(key, [])
        if isinstance(entries, str):
            return self._patterns.matches(entries, name)
        return any(f".{name}".endswith(f".{entry}") for entry in entries)

    def _patterned(self, key: str, default_key: str, target: str) -> Any:
        """The first pattern that matches the end of the name decides."""
        for pattern, value in self.get(key, {}).items():
            if self._patterns.matches(rf"(.*\.)?({pattern})", target):
                return value
        return self.get(default_key)

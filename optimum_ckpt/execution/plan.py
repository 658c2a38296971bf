"""Turns models into output files. Every name, size and byte offset is fixed here, before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory

from ..core.model import DEFAULT_ADAPTER, Model
from ..core.tensors import Constant, LazyTensor
from ..formats.json_file import json_bytes
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME, WeightFormat, is_gguf_name


@dataclass(frozen=True)
class Plan:
    """The content of each file, by its path within the output."""

    files: Mapping[str, LazyTensor] = field(default_factory=dict)
    entry_points: tuple[str, ...] = ()  # the files without which nothing loads; they are committed last
    manifest: Mapping[str, Any] | None = None  # its facts, if one is to be written with the files' hashes

    @property
    def is_gguf(self) -> bool:
        return any(map(is_gguf_name, self.entry_points))

    def __or__(self, other: "Plan") -> "Plan":
        return Plan({**self.files, **other.files}, self.entry_points + other.entry_points, other.manifest)


def plan_model(model: Model, weights: WeightFormat, max_shard_bytes: int) -> Plan:
    if not model.tensors:
        return Plan(model.files)
    shards = split_state_dict_into_shards_factory(
        dict(model.tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{weights.stem}{{suffix}}{weights.extension}",
        max_shard_size=max_shard_bytes,
    )
    files = {
        file: weights.content({name: model.tensors[name] for name in names})
        for file, names in shards.filename_to_tensors.items()
    }
    if shards.is_sharded:
        files[weights.index_name] = json_content({"metadata": shards.metadata, "weight_map": shards.tensor_to_filename})
    if model.config is not None:
        files[CONFIG_NAME] = json_content(model.config)
    return Plan({**files, **model.files}, (weights.index_name if shards.is_sharded else weights.name,))


def plan_adapter(adapter: Model, name: str, weights: WeightFormat) -> Plan:
    """PEFT's convention: the default adapter at the top and others in folders, each in a single file."""
    folder = "" if name == DEFAULT_ADAPTER else f"{name}/"
    files = {
        folder + weights.adapter_name: weights.content(adapter.tensors),
        folder + ADAPTER_CONFIG_NAME: json_content(adapter.config),
    }
    return Plan({**files, **adapter.files}, (folder + weights.adapter_name,))


def json_content(content: object) -> LazyTensor:
    return Constant.of_bytes(json_bytes(content))

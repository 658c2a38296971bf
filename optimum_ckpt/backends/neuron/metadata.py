"""Reads a stage's mp_metadata file, in the current layout (JSON) or the older one (a pickle), into one form."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UnsupportedCheckpointError, parsing
from ...core.names import require_plain_names
from ...formats.json_file import read_json
from ...formats.torch_reader import open_archive
from .layouts import Fused, GroupedQuery, Layout, Partition


@dataclass(frozen=True)
class Stage:
    partitions: dict[str, Partition | None]  # by stored name; None for a replicated tensor
    required: set[str]  # the names that the checkpoint must hold
    layouts: list[Layout]
    tp_size: int  # 0 where it is not recorded
    is_older: bool


def read_stage(path: Path, adapter: str | None) -> Stage:
    with parsing(path):
        if path.suffix == ".json":
            return _current_stage(read_json(path), adapter)
        return _older_stage(open_archive(path).root, adapter)


def _current_stage(metadata: dict[str, Any], adapter: str | None) -> Stage:
    require_plain_names(metadata["parameters"])
    partitions: dict[str, Partition | None] = {}
    required, tp_sizes = set(), [0]
    for listed, entry in metadata["parameters"].items():
        name = _stored_name(listed, adapter) if adapter else listed
        partitions[name] = None
        if entry["tensor_model_parallel"]:
            partitions[name] = Partition(entry["partition_dim"], entry["partition_stride"])
            tp_sizes.append(entry.get("num_partitions") or 0)
        if not adapter or name != listed:  # an adapter's metadata also lists the base model and other adapters
            required.add(name)

    layouts = []
    for module in metadata["model_weight_transformation_specs"]:
        for kind, spec in module["specs"]:
            layouts.append(_layout(module["module_fully_qualified_name"], kind, spec))
            tp_sizes.append(spec["tp_size"])
    return Stage(partitions, required, layouts, int(max(tp_sizes)), is_older=False)


def _stored_name(name: str, adapter: str) -> str:
    """PEFT leaves the adapter's name out when it saves."""
    name = name.replace(f".modules_to_save.{adapter}.", ".")
    return re.sub(rf"(\.lora_\w+)\.{re.escape(adapter)}(?=\.|$)", r"\1", name)


def _layout(module: str, kind: str, spec: dict[str, Any]) -> Layout:
    prefix = f"{module}." if module else ""
    if kind == "FusedLinearsSpec" and spec["fuse_axis"] in (0, "column"):
        linears = [prefix + name for name in spec["linear_names"]]
        return Fused(prefix + spec["fused_linear_name"], linears, spec["original_dims"])
    if kind == "GQAQKVColumnParallelLinearSpec":
        stored, *linears = (
            prefix + spec[f"{role}_projection_name"] for role in ("gqa_qkv", "query", "key", "value", "output")
        )
        return _grouped_query(stored, linears, spec)
    raise UnsupportedCheckpointError(f"{module} is sharded by a {kind} of a form that is not supported.")


def _grouped_query(stored: str, linears: list[str], spec: dict[str, Any]) -> GroupedQuery:
    *projections, output = linears
    heads, kv_heads, copies = spec["num_attention_heads"], spec["num_key_value_heads"], spec["kv_size_multiplier"]
    if not all(type(count) is int and count > 0 for count in (heads, kv_heads, copies)):
        raise ValueError(f"the head counts of {stored} are not positive integers")
    return GroupedQuery(stored, dict(zip("qkv", projections, strict=True)), output, heads, kv_heads, copies)


def _older_stage(metadata: dict[str, Any], adapter: str | None) -> Stage:
    partitions = {
        name: Partition(entry["partition_dim"]) if entry["kind"] == "sharded" else None
        for name, entry in metadata["sharded_metadata"].items()
    }
    grouped = metadata["gqa_qkv_metadata"]
    originals: dict[str, list[str]] = {}  # q, k and v in that order, by the module that stores them
    for original, stored in grouped["original_names_to_gqa_qkv_names"].items():
        if stored.rpartition(".")[2].startswith("weight"):
            originals.setdefault(_parent(stored), []).append(_parent(original))
    if originals and adapter:
        raise UnsupportedCheckpointError(
            "LoRA adapters with replicated KV heads from optimum-neuron 0.2.0 and earlier are not supported."
        )

    outputs = {_parent(_parent(name)): _parent(name) for name in grouped["output_projections_names"]}
    layouts: list[Layout] = [
        _grouped_query(stored, [*linears, outputs[_parent(stored)]], grouped) for stored, linears in originals.items()
    ]
    required = {name for name in partitions if not adapter or ".lora_" in name}
    return Stage(partitions, required, layouts, tp_size=0, is_older=True)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]

"""Shards a Llama state dict as optimum-neuron 0.4.5 does, at any size and TP.

It makes what the recorded cases cannot: large inputs and many ranks. A test holds it to the recorded shards.
"""

import json
import sys
import types
from unittest.mock import patch

import torch

XSER_MODULE = "torch_xla.utils.serialization"


class TensorReference:
    __module__ = XSER_MODULE

    def __init__(self, tid):
        self.tid = tid


def shard(state, config, tp, kv_copies=1):
    """The state dict of each rank, and the metadata."""
    ranks, parameters, specs = [{} for _ in range(tp)], {}, []

    def place(name, tensors, axis):
        pieces = [[t] * tp if axis is None else t.chunk(tp, axis) for t in tensors]
        for rank, *own in zip(ranks, *pieces, strict=True):
            rank[name] = torch.cat(own)
        parameters[name] = {"tensor_model_parallel": axis is not None}
        if axis is not None:
            parameters[name] |= {"partition_dim": axis, "partition_stride": len(tensors), "num_partitions": tp}

    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    per_copy = heads // kv_heads // kv_copies
    order = torch.arange(heads).view(kv_heads, kv_copies, per_copy).transpose(0, 1).flatten()

    def shuffled(tensor, axis):
        return tensor.unflatten(axis, (heads, -1)).index_select(axis, order).flatten(axis, axis + 1)

    for name, tensor in state.items():
        module, _, leaf = name.removesuffix(".weight").rpartition(".")
        common = {"bias": False, "tp_size": tp, "peft_type": None}
        if leaf == "gate_proj":
            place(f"{module}.gate_up_proj.weight", [tensor, state[f"{module}.up_proj.weight"]], 0)
            spec = {"fused_linear_name": "gate_up_proj", "linear_names": ["gate_proj", "up_proj"], "fuse_axis": 0}
            spec |= {"original_dims": [len(tensor)] * 2, **common}
            specs.append({"module_fully_qualified_name": module, "specs": [["FusedLinearsSpec", spec]]})
        elif kv_copies > 1 and leaf == "q_proj":
            place(f"{module}.qkv_proj.weight_q", [shuffled(tensor, 0)], 0)
            roles = {"gqa_qkv": "qkv", "query": "q", "key": "k", "value": "v", "output": "o"}
            spec = {f"{role}_projection_name": f"{short}_proj" for role, short in roles.items()}
            spec |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "kv_size_multiplier": kv_copies}
            spec |= {"q_output_size_per_partition": len(tensor) // tp, "fuse_qkv": False, **common}
            spec |= {"kv_output_size_per_partition": len(tensor) // per_copy // tp}
            specs.append({"module_fully_qualified_name": module, "specs": [["GQAQKVColumnParallelLinearSpec", spec]]})
        elif kv_copies > 1 and leaf in ("k_proj", "v_proj"):
            place(f"{module}.qkv_proj.weight_{leaf[0]}", [tensor.repeat(kv_copies, 1)], 0)
        elif leaf in ("o_proj", "down_proj"):
            place(name, [shuffled(tensor, 1) if leaf == "o_proj" else tensor], 1)
        elif leaf != "up_proj":
            place(name, [tensor], 0 if tensor.ndim == 2 else None)
    return ranks, {"parameters": parameters, "model_weight_transformation_specs": specs}


def save_neuron(folder, state, config, tp, kv_copies=1, xser=True):
    ranks, metadata = shard(state, config, tp, kv_copies)
    (folder / "shards/model").mkdir(parents=True)
    for number, rank in enumerate(ranks):
        path = folder / f"shards/model/dp_rank_00_tp_rank_{number:02}_pp_rank_00.pt"
        (_save_xser if xser else torch.save)(rank, path)
    (folder / "shards/mp_metadata_pp_rank_0.json").write_text(json.dumps(metadata))
    (folder / "config.json").write_text(json.dumps(config))
    for marker in ("checkpoint", "done"):
        (folder / "shards" / marker).write_text("1")
    return folder


def _save_xser(state, path):
    tensors = path.with_name(f"{path.name}.tensors")
    tensors.mkdir()
    for tid, tensor in enumerate(state.values()):
        torch.save(tensor, tensors / f"tensor_{tid}.pt")
    module = types.ModuleType(XSER_MODULE)
    module.TensorReference = TensorReference
    with patch.dict(sys.modules, dict.fromkeys(["torch_xla", "torch_xla.utils", XSER_MODULE], module)):
        torch.save({name: TensorReference(tid) for tid, name in enumerate(state)}, path)

"""Real DCP checkpoints: by ranks over gloo, and by one process that writes Megatron's layout."""

import json
from argparse import Namespace

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


def spread(state, mesh, *placements):
    """`state` as DTensors. Every rank holds all of it, so nothing is sent."""

    def place(tensor):
        fitting = [each if not each.is_shard() or each.dim < tensor.ndim else Replicate() for each in placements]
        return distribute_tensor(tensor, mesh, fitting, src_data_rank=None)

    return {name: place(tensor) for name, tensor in state.items()}


def with_adam_state(model):
    """What `get_state_dict` gives after a step that changes no weight."""
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    assert all(isinstance(tensor, DTensor) for tensor in weights.values())
    return {"model": weights, "optim": optimizer}


def megatron_layer(state, prefix, groups):
    def fused_qkv(kind):
        parts = [state[f"{prefix}self_attn.{role}_proj.{kind}"].unflatten(0, (groups, -1)) for role in "qkv"]
        return torch.cat(parts, 1).flatten(0, 1)

    renames = {
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
        "post_attention_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
        **{f"self_attn.{role}_norm.weight": f"self_attention.{role}_layernorm.weight" for role in "qk"},
        **{f"self_attn.o_proj.{kind}": f"self_attention.linear_proj.{kind}" for kind in ("weight", "bias")},
        **{f"mlp.down_proj.{kind}": f"mlp.linear_fc2.{kind}" for kind in ("weight", "bias")},
    }
    layer = {theirs: state[prefix + ours] for ours, theirs in renames.items() if prefix + ours in state}
    for kind in ("weight", "bias"):
        if f"{prefix}self_attn.q_proj.{kind}" in state:
            layer[f"self_attention.linear_qkv.{kind}"] = fused_qkv(kind)
        if f"{prefix}mlp.up_proj.{kind}" in state:
            halves = [state[f"{prefix}mlp.{role}_proj.{kind}"] for role in ("gate", "up")]
            layer[f"mlp.linear_fc1.{kind}"] = torch.cat(halves)
    return layer


def megatron_state(model, stacked=True, padding=32):
    """The global tensors that Megatron saves for a transformers model."""
    config, state = model.config, model.state_dict()
    layers = [
        megatron_layer(state, f"model.layers.{number}.", config.num_key_value_heads)
        for number in range(config.num_hidden_layers)
    ]
    if stacked:
        tensors = {f"decoder.layers.{name}": torch.stack([layer[name] for layer in layers]) for name in layers[0]}
    else:
        tensors = {f"decoder.layers.{n}.{name}": t for n, layer in enumerate(layers) for name, t in layer.items()}
    vocabulary = {"embedding.word_embeddings.weight": "model.embed_tokens.weight"}
    vocabulary |= {} if config.tie_word_embeddings else {"output_layer.weight": "lm_head.weight"}
    for theirs, ours in vocabulary.items():
        tensors[theirs] = torch.nn.functional.pad(state[ours], (0, 0, 0, padding), value=7)
    return tensors | {"decoder.final_layernorm.weight": state["model.norm.weight"]}


def save_megatron(folder, tensors, common_entry=False, **arguments):
    common = {"args": Namespace(**arguments), "iteration": 20}
    entries = {"common_state/shard_0_1": [common]} if common_entry else {}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(tensors | entries, checkpoint_id=folder, planner=planner)
    if not common_entry:
        torch.save(common, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder

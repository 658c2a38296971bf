"""Llama checkpoints of any size in a few megabytes of disk: the weights are holes, and the ranks are links."""

import io
import json
import os
import pickle
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch

from optimum_ckpt.core.boxes import Shape
from optimum_ckpt.core.model import Model
from optimum_ckpt.transforms.architectures import FAMILIES
from tests.support.neuron import _save_xser, shard

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8}
SIZES = {
    # The vocabulary is padded by 256, so that 512 ranks have equal shares.
    "405b": {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "vocab_size": 128512},
    "small": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 32000},
}
PAGE = 4096


def zero3(folder: Path, sizes: str, layers: int, ranks: int) -> None:
    shapes = _shapes(_save_config(folder, sizes, layers))
    (tag := folder / "global_step1").mkdir()
    (folder / "latest").write_text(tag.name)
    groups = [{name: torch.Size(each) for name, each in shapes.items() if len(each) == ndim} for ndim in (2, 1)]
    module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
    models = [tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)]
    torch.save({"module": module, "param_shapes": groups, "dp_world_size": ranks}, models[0])

    def partitions() -> list[torch.Tensor]:
        return [torch.empty(sum(-(-shape.numel() // ranks) for shape in group.values())) for group in groups]

    moments = [{"exp_avg": a, "exp_avg_sq": b} for a, b in zip(partitions(), partitions(), strict=True)]
    state = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": {"state": dict(enumerate(moments))}}
    optimizers = [tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
    with torch.serialization.skip_data():
        torch.save({"optimizer_state_dict": state | {"fp32_flat_groups": partitions()}}, optimizers[0])
    for first, *others in (models, optimizers):
        _link(first, others)


def neuron(folder: Path, sizes: str, layers: int, tp: int, pp: int) -> None:
    """With xser. Every stage lists every layer, but the files of those that it does not own are left out."""
    config = _save_config(folder, sizes, layers)
    meta = {
        name: torch.empty(shape, device="meta") for name, shape in _shapes(config | {"num_hidden_layers": 1}).items()
    }
    (pieces, *_), described = shard(meta, config, tp, max(1, tp // config["num_key_value_heads"]))
    (model := folder / "shards/model").mkdir(parents=True)
    originals = {name: folder / "shards" / f"{name}.original" for name in pieces}
    for name, path in originals.items():
        with path.open("wb") as file:
            _write_with_holes(file, _archive(tuple(pieces[name].shape)))

    def in_layers(name: str, numbers: Iterable[int]) -> list[str]:
        return [name.replace(".0.", f".{number}.") for number in numbers]

    tids = {name: tid for tid, name in enumerate({n: 0 for name in pieces for n in in_layers(name, range(layers))})}
    _save_xser(dict.fromkeys(tids, torch.empty(0)), listing := folder / "shards/listing")
    for stage in range(pp):
        own = range(stage * layers // pp, (stage + 1) * layers // pp)
        outer = {name for name in pieces if stage == (0 if "embed" in name else pp - 1)}
        held = {n: name for name in pieces if ".0." in name or name in outer for n in in_layers(name, own)}
        specs = [
            spec | {"module_fully_qualified_name": name}
            for spec in described["model_weight_transformation_specs"]
            for name in in_layers(spec["module_fully_qualified_name"], own)
        ]
        parameters = {name: described["parameters"][origin] for name, origin in held.items()}
        metadata = {"parameters": parameters, "model_weight_transformation_specs": specs}
        (folder / f"shards/mp_metadata_pp_rank_{stage}.json").write_text(json.dumps(metadata))
        ranks = [model / f"dp_rank_00_tp_rank_{rank:02}_pp_rank_{stage:02}.pt" for rank in range(tp)]
        _link(listing, ranks)
        for rank in ranks:
            Path(f"{rank}.tensors").mkdir()
        for name, origin in held.items():
            _link(originals[origin], (Path(f"{rank}.tensors/tensor_{tids[name]}.pt") for rank in ranks))
    (folder / "shards/done").write_text("1")


def dcp(folder: Path, sizes: str, layers: int, ranks: int) -> None:
    """The model alone, as Trainer saves it, with every tensor cut by rows."""
    from torch.distributed.checkpoint import filesystem, metadata

    files = [f"__{rank}_0.distcp" for rank in range(ranks)]
    tensors: dict[str, Any] = {}
    places = {}
    with (folder / files[0]).open("wb") as file:
        for name, (rows, *rest) in _shapes(_save_config(folder, sizes, layers)).items():
            piece, start = (rows // ranks, *rest), file.tell()
            _write_with_holes(file, data := _archive(piece))
            chunks = []
            for rank in range(ranks):
                offsets = (rank * piece[0], *[0] * len(rest))
                chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(piece)))
                place = filesystem._StorageInfo(files[rank], start, len(data))
                places[metadata.MetadataIndex(name, offsets, rank)] = place
            properties = metadata.TensorProperties(torch.bfloat16)
            tensors[name] = metadata.TensorStorageMetadata(properties, torch.Size((rows, *rest)), chunks)
    _link(folder / files[0], (folder / name for name in files[1:]))
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(metadata.Metadata(tensors, storage_data=places), file)


def _save_config(folder: Path, sizes: str, layers: int) -> dict[str, Any]:
    config: dict[str, Any] = {**LLAMA, **SIZES[sizes], "num_hidden_layers": layers, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def _shapes(config: dict[str, Any]) -> dict[str, Shape]:
    family, model = FAMILIES["llama"], Model({}, config)
    shapes = {f"model.{name}": shape for name, shape in family.outer(model)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in family.layer(model, number)}
    return shapes | {family.head: shapes["model.embed_tokens.weight"]}


@cache
def _archive(shape: Shape) -> bytes:
    torch.save(torch.zeros(shape, dtype=torch.bfloat16), buffer := io.BytesIO())
    return buffer.getvalue()


def _write_with_holes(file: BinaryIO, archive: bytes) -> None:
    """An archive of zeros has nothing else between its first page and its last."""
    start = file.tell()
    file.write(archive[:PAGE])
    file.seek(start + max(0, len(archive) - PAGE))
    file.write(archive[-PAGE:])


def _link(original: Path, copies: Iterable[Path]) -> None:
    for copy in copies:
        os.link(original, copy)

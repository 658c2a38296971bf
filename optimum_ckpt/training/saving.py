"""Writes what lives in the training process: a model, or only what describes it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.utils import extract_model_from_parallel
from safetensors.torch import save_file

from ..backends.side_files import TOKENIZER_PATTERNS
from ..core.errors import UnsupportedCheckpointError, some
from ..core.model import DEFAULT_ADAPTER
from ..formats.weight_files import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, WEIGHT_FORMATS


def unwrapped(model: Any) -> Any:
    """Without DDP's and torch.compile's wrappers. The model itself is not changed."""
    return extract_model_from_parallel(model, keep_fp32_wrapper=True, keep_torch_compile=False)


def identity_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for the names of a tied weight."""
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def has_tokenizer(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in TOKENIZER_PATTERNS)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files then move into `folder`, the weights last, so that a failed save does not load."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as staging:
        yield Path(staging)
        endings = (".safetensors", ".bin", ".index.json")
        for path in sorted(
            Path(staging).iterdir(), key=lambda each: (each.name.endswith(endings), "index" in each.name)
        ):
            path.rename(folder / path.name)


def save_model(model: Any, folder: Path) -> None:
    model = unwrapped(model)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
        return
    state = model.state_dict()
    if others := [name for name, value in state.items() if not hasattr(value, "data_ptr")]:
        raise UnsupportedCheckpointError(f"Only tensors can be saved, and the model's state has {some(others)}.")
    first_names = {identity_of(tensor): name for name, tensor in reversed(state.items())}
    # safetensors takes neither views nor strided tensors.
    tensors = {name: state[name].contiguous().to("cpu", copy=True) for name in first_names.values()}
    save_file(tensors, folder / WEIGHT_FORMATS["safetensors"].name, {"format": "pt"})


def describe_adapters(model: Any, folder: Path) -> None:
    """Adds the adapters' configs, where a sharded save left them out."""
    adapters = getattr(unwrapped(model), "peft_config", None)
    if adapters and not any(folder.rglob(ADAPTER_CONFIG_NAME)):
        for name, settings in adapters.items():
            settings.save_pretrained(str(folder if name == DEFAULT_ADAPTER else folder / name))


def describe_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Adds the config and the tokenizer, where a sharded save left them out. An adapter takes its base's config."""
    model = unwrapped(model)
    is_saved = has_tokenizer(folder) or any(folder.glob("*processor_config.json"))
    if hasattr(tokenizer, "save_pretrained") and not is_saved:
        tokenizer.save_pretrained(folder)
    has_config = hasattr(getattr(model, "config", None), "save_pretrained")
    if not has_config or getattr(model, "peft_config", None) or (folder / CONFIG_NAME).exists():
        return
    config = copy.deepcopy(model.config)
    # FSDP puts a class of its own in front of the model's.
    config.architectures = [next(each.__name__ for each in type(model).__mro__ if "FSDP" not in each.__name__)]
    config.save_pretrained(folder)
    if (generation := getattr(model, "generation_config", None)) and not (folder / GENERATION_CONFIG_NAME).exists():
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)

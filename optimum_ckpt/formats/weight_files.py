"""The weight files of a Hugging Face folder: their names, and reading one whatever its format."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UnsupportedCheckpointError
from ..core.files import File
from ..core.model import Tensors
from ..core.tensors import LazyTensor
from .safetensors_file import read_safetensors, safetensors_bytes
from .torch_reader import LEGACY_MAGIC, TorchArchive, archive_in, describe
from .torch_writer import torch_bytes

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
GGUF_EXTENSION = ".gguf"


@dataclass(frozen=True)
class WeightFormat:
    stem: str
    extension: str
    content: Callable[[Tensors], LazyTensor]

    @property
    def name(self) -> str:
        return self.stem + self.extension

    @property
    def index_name(self) -> str:
        return f"{self.name}.index.json"

    @property
    def adapter_name(self) -> str:
        return f"adapter_model{self.extension}"

    def is_shard(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{self.stem}-\d+-of-\d+\{self.extension}", name))

    def files_in(self, folder: Path, *, adapter: bool) -> list[Path]:
        """Those present, starting with the ones that a loader looks for."""
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
        if adapter:
            return [path for path in paths if path.name == self.adapter_name]
        entry_points = [path for path in paths if path.name in (self.name, self.index_name)]
        return entry_points + [path for path in paths if self.is_shard(path.name)]


# In the order in which transformers prefers them.
WEIGHT_FORMATS = {
    "safetensors": WeightFormat("model", ".safetensors", safetensors_bytes),
    "pytorch": WeightFormat("pytorch_model", ".bin", torch_bytes),
}


def weight_files_in(folder: Path, *, adapter: bool = False) -> list[Path]:
    """Those of either format."""
    return [path for weights in WEIGHT_FORMATS.values() for path in weights.files_in(folder, adapter=adapter)]


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(GGUF_EXTENSION)


def open_weights(path: Path) -> dict[str, LazyTensor] | TorchArchive:
    """A file's tensors if it is safetensors, or else its torch archive. The content decides, not the extension."""
    file = File.at(path)
    head = file.read(0, min(file.size, 32))
    is_safetensors = head[8:9] == b"{" and not head.startswith((LEGACY_MAGIC, b"GGUF"))
    return read_safetensors(file)[0] if is_safetensors else archive_in(file, head)


def read_weights(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a file that holds a flat state dict and nothing else."""
    archive = open_weights(path)
    if isinstance(archive, dict):
        return archive
    if not isinstance(archive.root, dict) or not all(isinstance(name, str) for name in archive.root):
        raise UnsupportedCheckpointError(f"{path} is not a state dict: {describe(archive.root)}.")
    return {name: archive.tensor(value, name) for name, value in archive.root.items()}

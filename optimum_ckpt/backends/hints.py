"""What the user tells a backend beyond the path, and how a backend completes its tensors into a model."""

from dataclasses import dataclass
from pathlib import Path

from ..core.errors import OptionError
from ..core.model import Model, Tensors
from ..formats.json_file import read_json
from ..formats.weight_files import CONFIG_NAME
from .side_files import find_side_files


@dataclass(frozen=True)
class Hints:
    config: Path | None = None  # a config.json, or a folder with one
    weights: str | None = None  # which of several sets of weights, such as "ema"

    def model(self, tensors: Tensors, *folders: Path) -> Model:
        """`tensors` with the config and tokenizer from the first of `folders` that has them, or else from --config."""
        given = self.config / CONFIG_NAME if self.config and self.config.is_dir() else self.config
        if given and not given.is_file():
            raise OptionError(f"--config: there is no {given}.")
        own = next((folder / CONFIG_NAME for folder in folders if (folder / CONFIG_NAME).exists()), None)
        config = read_json(path) if (path := own or given) else None

        is_in_model_folder = given and given.name == CONFIG_NAME
        files, notes = find_side_files([*folders, *([given.parent] if given and is_in_model_folder else [])], config)
        if own and given and not own.samefile(given):
            notes.append(f"The checkpoint's own {CONFIG_NAME} was used; --config only supplies what is missing.")
        return Model(tensors, config, files, tuple(notes))

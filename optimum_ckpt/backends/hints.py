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
    outer: tuple[Path, ...] = ()  # folders around the checkpoint, such as its run

    def model(self, tensors: Tensors, *folders: Path) -> Model:
        """`tensors` with the config and tokenizer from the first of `folders` that has them, or else from --config."""
        given = self.config / CONFIG_NAME if self.config and self.config.is_dir() else self.config
        if given and not given.is_file():
            raise OptionError(f"--config: there is no {given}.")
        own = next((folder / CONFIG_NAME for folder in folders if (folder / CONFIG_NAME).exists()), None)
        config = read_json(own) if own else None
        # A config.json without a model type holds the run's own settings.
        is_own_used = config is not None and (not given or "model_type" in config)
        if not is_own_used:
            around = (read_json(folder / CONFIG_NAME) for folder in self.outer if (folder / CONFIG_NAME).is_file())
            config = read_json(given) if given else next((each for each in around if "model_type" in each), None)

        supplied = [given.parent] if given and given.name == CONFIG_NAME else []
        files, notes = find_side_files([*folders, *supplied, *self.outer], config)
        if is_own_used and own and given and own.resolve() != given.resolve():
            notes.append(f"The checkpoint's own {CONFIG_NAME} was used; --config only supplies what is missing.")
        return Model(tensors, config, files, tuple(notes))

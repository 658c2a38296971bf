"""`HuggingFaceCheckpoint`: a checkpoint as an object that can be passed around and asked for its parts."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ..api.convert import consolidate, quantize
from ..api.export import Release, export
from ..api.merging import contents_of
from ..api.opening import describe_checkpoint, open_checkpoint
from ..api.options import Options, Place
from ..api.writing import Conversion
from ..backends import read_checkpoint
from ..backends.hints import Hints
from ..backends.locate import as_path, locate
from ..backends.steps import ARGUMENTS_NAME, RAY_INNER_NAME
from ..core.errors import CheckpointNotFoundError, OptionError, OutputError
from ..core.files import files_of
from ..core.remote import is_remote
from .arguments import read_training_arguments
from .loading import UNTIED, load_adapters, load_tensors, misfit, refusal
from .preprocessor import load_preprocessor, save_preprocessor
from .saving import filling, has_tokenizer, save_model, unwrapped


class HuggingFaceCheckpoint:
    """Any checkpoint that optimum-ckpt reads. Make one with `from_model`, `from_directory` or `from_checkpoint`.

        checkpoint = HuggingFaceCheckpoint.from_directory("run/checkpoint-500")
        model = checkpoint.get_model(AutoModelForCausalLM)

    The keywords of the last two are options for reading it, such as `config`, `base_model` or `merge_lora`.
    """

    def __init__(self, source: Any, **options: Any) -> None:
        Options.parse(options)
        self._source = source if hasattr(source, "filesystem") else locate(source)  # Ray's, if it is remote
        self._options = options
        self._download: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def from_model(
        cls, model: Any, tokenizer: Any = None, *, path: Place, preprocessor: Any = None
    ) -> "HuggingFaceCheckpoint":
        """Saves a transformers or PEFT model, or a plain module's state, to a folder that is new or empty."""
        if not isinstance(model, torch.nn.Module):
            raise OptionError(f"`model` must be a torch module, not a {type(model).__name__}.")
        folder = _require_empty(_local(path))
        with filling(folder) as staging:
            if preprocessor is not None:
                save_preprocessor(preprocessor, tokenizer, staging)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            save_model(model, staging)
        return cls(folder)

    @classmethod
    def from_directory(cls, path: Place, **options: Any) -> "HuggingFaceCheckpoint":
        return cls(_local(path), **options)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, **options: Any) -> "HuggingFaceCheckpoint":
        """From a `ray.train.Checkpoint`. One in remote storage is downloaded once, when it is first needed."""
        if isinstance(checkpoint, HuggingFaceCheckpoint):
            return cls(checkpoint._source, **(checkpoint._options | options))
        if not isinstance(checkpoint, _ray_checkpoint()):
            raise OptionError(f"Expected a ray.train.Checkpoint, not a {type(checkpoint).__name__}.")
        return cls(as_path(checkpoint.path) if checkpoint.filesystem.type_name == "local" else checkpoint, **options)

    def to_ray(self) -> Any:
        """A `ray.train.Checkpoint` of the same files, for `ray.train.report`."""
        return _ray_checkpoint().from_directory(self._folder) if isinstance(self._source, Path) else self._source

    @property
    def path(self) -> Path:
        """Where it is on this machine."""
        if isinstance(self._source, Path):
            return self._source
        if self._download is None:
            download = tempfile.TemporaryDirectory(prefix="optimum-ckpt-")
            self._source.to_directory(download.name)
            self._download = download
        return Path(self._download.name)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """Its own folder, to be read and not changed."""
        yield str(self._folder)

    def to_directory(self, path: Place | None = None) -> str:
        """Copies its files to `path`, which must be new or empty, or to a temporary folder that the caller removes."""
        target = Path(tempfile.mkdtemp(prefix="optimum-ckpt-")) if path is None else _local(path)
        if target.resolve() == self.path.resolve():
            return str(target)
        if target.resolve().is_relative_to(self.path.resolve()):
            raise OutputError(f"{target} lies inside the checkpoint. Choose another folder.")
        _require_empty(target).mkdir(parents=True, exist_ok=True)
        if self.path.is_dir():
            shutil.copytree(self.path, target, dirs_exist_ok=True)
        else:
            shutil.copy2(self.path, target)
        return str(target)

    def get_model(self, model: Any, **kwargs: Any) -> Any:
        """The trained model, from a class with `from_pretrained`, a plain module's class, or an instance.

        `kwargs` go to `from_pretrained`, or else to the class. An instance must fit exactly, and is loaded in place.
        """
        if isinstance(model, torch.nn.Module):
            if kwargs:
                raise OptionError(f"{', '.join(kwargs)} cannot be applied to a model that is already built.")
            self._load_into(unwrapped(model))
            return model
        if hasattr(model, "from_pretrained"):
            supplied = {"config": kwargs.pop("config")} if isinstance(kwargs.get("config"), str | os.PathLike) else {}
            with self._loadable(self._options | supplied, needs_config="config" not in kwargs) as folder:
                return model.from_pretrained(str(folder), **kwargs)
        if isinstance(model, type) and issubclass(model, torch.nn.Module):
            return self.get_model(model(**kwargs))
        raise OptionError(f"Expected a model or its class, such as AutoModelForCausalLM, not {model!r:.80}.")

    def get_tokenizer(self, cls: Any = None, **kwargs: Any) -> Any:
        """`cls.from_pretrained` on the tokenizer's files. `cls` defaults to AutoTokenizer."""
        folder: Path | None = self._files
        if not has_tokenizer(self._files):  # it may be in a folder nearby, or in the one that `config` names
            side_files = describe_checkpoint(self.path, Options.parse(self._options)).model.files
            folders = sorted(file.path.parent for file in files_of(side_files.values()))
            folder = next(filter(has_tokenizer, folders), None)
        if folder is None:
            raise CheckpointNotFoundError(f"{self.path} has no tokenizer. The `config` option can name a model's.")
        return (cls or transformers.AutoTokenizer).from_pretrained(str(folder), **kwargs)

    def get_training_arguments(self) -> Any:
        """The run's `TrainingArguments`, or None if they were not saved. Their pickle is read as data."""
        return read_training_arguments(path) if (path := self._files / ARGUMENTS_NAME).exists() else None

    def get_preprocessor(self, *, trusted: bool = False, **kwargs: Any) -> Any:
        """The preprocessor, or None. Unless it is one of Hugging Face's, loading it runs code and needs `trusted`."""
        return load_preprocessor(self._files, trusted, **kwargs)

    def consolidate(self, output: Place | None = None, **options: Any) -> Conversion:
        return consolidate(self.path, self._lasting(output), **(self._options | options))

    def quantize(self, output: Place | None = None, **options: Any) -> Conversion:
        return quantize(self.path, self._lasting(output), **(self._options | options))

    def export(self, output: Place | None = None, **options: Any) -> Release:
        return export(self.path, output, **(self._options | options))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"HuggingFaceCheckpoint({str(self._source)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_download": None}

    @property
    def _folder(self) -> Path:
        if not self.path.is_dir():
            raise OptionError(f"{self.path} is a single file. `to_directory` copies it into a folder.")
        return self.path

    @property
    def _files(self) -> Path:
        """The folder with the Trainer's small files."""
        inner = self.path / RAY_INNER_NAME
        return inner if inner.is_dir() else self.path if self.path.is_dir() else self.path.parent

    def _lasting(self, output: Place | None) -> Place | None:
        if output is None and not isinstance(self._source, Path):
            raise OptionError("This checkpoint is in remote storage, so give an `output` folder.")
        return output

    @contextmanager
    def _loadable(self, options: dict[str, Any], *, needs_config: bool) -> Iterator[Path]:
        """A folder for `from_pretrained`: the checkpoint's own, or else a consolidated one that lasts for the block."""
        opened = open_checkpoint(self.path, Options.parse(options))
        if needs_config and opened.model.config is None and not opened.adapters:
            raise OptionError(f"{self.path} has no config.json. Pass config=PATH_OR_ID, or a model instance.")
        if opened.format == "huggingface" and opened.folder and not options:
            stored = read_checkpoint(self.path, Hints()).model
            if (stored.tensors.keys(), stored.config) == (opened.model.tensors.keys(), opened.model.config):
                yield opened.folder
                return
        with tempfile.TemporaryDirectory(prefix="optimum-ckpt-") as folder:
            yield consolidate(self.path, folder, **options).output

    def _load_into(self, model: Any) -> None:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise OptionError("The model is on the meta device, which holds no values. Pass its class instead.")
        options = Options.parse(self._options)
        contents = contents_of(open_checkpoint(self.path, options), options, merge_by_default=False)
        if contents.adapters:
            return load_adapters(model, contents.adapters)
        state = model.state_dict()
        if (reason := misfit(contents.model.tensors, state)) is None:
            return load_tensors(model, contents.model.tensors)
        # The module that was trained may differ from the saved form: it holds the model, or its experts are fused.
        if misfit(stored := describe_checkpoint(self.path, options).model.tensors, state) is None:
            return load_tensors(model, stored)
        if UNTIED in reason or not isinstance(model, transformers.PreTrainedModel):
            raise refusal(model, reason)
        return self._load_renamed(model, reason)

    def _load_renamed(self, model: Any, reason: str) -> None:
        """transformers renames and fuses some tensors while loading, and only `from_pretrained` knows how."""
        settings = {"config": model.config, "dtype": model.dtype, "ignore_mismatched_sizes": True}
        with self._loadable(self._options, needs_config=False) as folder:
            twin, report = type(model).from_pretrained(str(folder), output_loading_info=True, **settings)
            if any(report.values()) or twin.state_dict().keys() != model.state_dict().keys():
                raise refusal(model, reason)
            model.load_state_dict(twin.state_dict())


def _local(place: Place) -> Path:
    if is_remote(path := as_path(place)):
        raise OptionError(f"{place} is not a local folder. For remote storage, use a ray.train.Checkpoint or `export`.")
    return path


def _require_empty(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise OutputError(f"{folder} is not an empty folder, and its files could mix with the checkpoint's.")
    return folder


def _ray_checkpoint() -> Any:
    try:
        from ray.train import Checkpoint
    except ImportError as error:
        raise OptionError("This needs Ray Train: pip install 'ray[train]'.") from error
    return Checkpoint

"""The model card. It is built from a short list of facts, so no path, token or training argument can reach it."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.files import Storage
from ..core.tensors import Constant, LazyTensor
from ..formats.manifest import CARD_NAME

SIGNATURE = b"<!-- Written by optimum-ckpt (%08x). A later export keeps this card if you edit it. -->\n"
# Trainer's, TRL's and PEFT's own cards, which list training arguments and local paths.
GENERATED = re.compile(rb"generated_from_trainer|\[More Information Needed\]")
MAX_CARD_BYTES = 16 << 20


@dataclass(frozen=True)
class Facts:
    title: str
    repository: str | None
    base_model: str | None
    step: int | None
    averaged_steps: list[int]
    metrics: Mapping[str, float]
    dtype: str | None
    scheme: str | None
    library: str  # transformers, peft, gguf or pytorch
    loader: str | None  # the class that loads it, as "module:Class"


def users_card(output: Path, checkpoint: Path, run: Path) -> LazyTensor | None:
    """A card that the user wrote or edited. A run's README must look like one, as it may be private notes."""
    for folder in (output, checkpoint, run):
        if not (path := folder / CARD_NAME).is_file() or (path.is_symlink() and path.resolve().name != CARD_NAME):
            continue
        content = Storage.of_file(path).as_bytes()
        text = content.narrow(0, 0, min(content.nbytes, MAX_CARD_BYTES)).read().tobytes()
        if folder != output and GENERATED.search(text):
            continue
        is_card = folder in (output, checkpoint) or text.removeprefix(b"\xef\xbb\xbf").startswith(b"---")
        if is_card and text != _signed(text[: -len(_signed(b""))]):
            return content
    return None


def _signed(text: bytes) -> bytes:
    """The checksum tells our own card from an edited one."""
    return text + SIGNATURE % zlib.crc32(text)


def write_card(facts: Facts) -> LazyTensor:
    from huggingface_hub.repocard_data import ModelCardData

    tags = ["optimum-ckpt", *([facts.scheme] if facts.scheme else [])]
    header = ModelCardData(base_model=facts.base_model, library_name=facts.library, tags=tags).to_yaml()
    rows = {
        "Base model": facts.base_model,
        "Training step": facts.step,
        "Mean of steps": ", ".join(map(str, facts.averaged_steps)) or None,
        "Dtype": facts.dtype,
        "Quantization": facts.scheme,
        **{name: f"{value:.6g}" for name, value in facts.metrics.items()},
    }
    table = [f"| {_text(name)} | {_text(value)} |" for name, value in rows.items() if value is not None]
    lines = ["---", header, "---", "", f"# {_text(facts.title)}", "", "| | |", "|---|---|", *table]
    return Constant.of_bytes(_signed("\n".join([*lines, "", "## How to load", "", *_loading(facts), "", ""]).encode()))


def _text(value: object) -> str:
    """Markdown and HTML show these characters as they are."""
    line = " ".join(str(value).encode(errors="replace").decode().split())
    return re.sub(r"[^\w .,/=+-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", line)


def _loading(facts: Facts) -> list[str]:
    place = facts.repository or "path/to/this/folder"
    if facts.library == "gguf":
        return ["```sh", f"llama-cli {f'-hf {place}' if facts.repository else '-m path/to/this/file.gguf'}", "```"]
    if not re.fullmatch(r"[\w.]+:\w+", facts.loader or ""):
        return ["Call `from_pretrained` of the model's own class, which inherits `PyTorchModelHubMixin`."]
    module, name = str(facts.loader).split(":")
    return ["```python", f"from {module} import {name}", "", f'model = {name}.from_pretrained("{place}")', "```"]

"""Finds the files that travel with the weights: tokenizer, processor, generation config and custom code."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..core.files import Storage
from ..core.model import Config, Tensors
from ..core.tensors import LazyTensor
from ..formats.json_file import read_json
from ..formats.weight_files import GENERATION_CONFIG_NAME

TOKENIZER_PATTERNS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model*",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*vocab.json",
    "vocab-*.json",
    "*vocab.txt",
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
    "*piece*.model",
    "spm*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# Each group comes whole from one folder: half of one tokenizer and half of another would load, and be wrong.
GROUPS = (TOKENIZER_PATTERNS, (GENERATION_CONFIG_NAME,), ("*processor_config.json",))
RELATIVE_IMPORT = re.compile(rb"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)


def find_side_files(folders: Sequence[Path], config: Config | None) -> tuple[dict[str, LazyTensor], list[str]]:
    """Their contents by name, and notes on what was left out."""
    found: dict[str, Path] = {}
    for patterns in GROUPS:
        for folder in folders:
            paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if _is_visible_file(path)]
            if any("chat_template" not in str(path.relative_to(folder)) for path in paths):
                found |= {path.relative_to(folder).as_posix(): path for path in paths}
                break

    notes = []
    configs = [config or {}, *(read_json(path) for name, path in found.items() if name.endswith("_config.json"))]
    waiting = [module for each in configs for module in _custom_modules(each.get("auto_map"))]
    while waiting:
        name = f"{waiting.pop()}.py"
        if name in found:
            continue
        if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
            found[name] = path
            waiting += [(first or second).decode() for first, second in RELATIVE_IMPORT.findall(path.read_bytes())]
        elif (note := f"The custom code {name} was not found; --config can name a folder that has it.") not in notes:
            notes.append(note)

    for name in [name for name, path in found.items() if _is_foreign_link(path)]:
        notes.append(f"Left out {name}: it is a link to an unrelated file, {found.pop(name).resolve().name}.")
    return {name: _content(path) for name, path in found.items()}, notes


def overlay(base: Tensors, own: Tensors) -> Tensors:
    """The base model's side files, with each group that an adapter saved replaced by the adapter's."""

    def within(patterns: Sequence[str], files: Tensors) -> set[str]:
        return {name for name in files for pattern in patterns if fnmatchcase(name, pattern)}

    replaced = {name for patterns in GROUPS if within(patterns, own) for name in within(patterns, base)}
    return {**{name: content for name, content in base.items() if name not in replaced}, **own}


def _content(path: Path) -> LazyTensor:
    """The file's bytes, unless an editor gave it a BOM: transformers would refuse that, or put it into every prompt."""
    content, size = Storage.of_file(path).as_bytes(), len(BOM_UTF8)
    is_text = path.suffix in (".json", ".jinja") and content.size >= size
    has_bom = is_text and content.narrow(0, 0, size).read().tobytes() == BOM_UTF8
    return content.narrow(0, size, content.size - size) if has_bom else content


def _is_visible_file(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".")


def _custom_modules(auto_map: Any) -> Iterator[str]:
    """The local modules in entries such as "modeling_foo.FooModel". One with "--" lives in another repository."""
    for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str) and (match := re.fullmatch(r"(\w+)\.\w+", reference)):
                yield match[1]


def _is_foreign_link(path: Path) -> bool:
    """Whether copying `path` would put some other file of this machine into the output."""
    target = path.resolve()
    is_hub_cache = target.parent.name == "blobs"
    return not (is_hub_cache or target.name == path.name or path.parent.resolve() in target.parents)

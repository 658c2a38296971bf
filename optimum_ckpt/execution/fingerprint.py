"""Tells whether two runs would write the same bytes, without reading any."""

import hashlib
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from typing import Any


def fingerprint(*values: object) -> str:
    """A hash of lazy tensors as descriptions: their source files with size and time, and every step and setting."""
    known: dict[int, tuple[object, str]] = {}  # each value is kept, so that its id stays its own

    def describe(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(describe, value))})"
        if not is_dataclass(value):
            return repr(value)
        if id(value) not in known:
            parts = [describe(getattr(value, field.name)) for field in fields(value) if field.repr]
            text = f"{type(value).__name__}({','.join(parts)})"
            known[id(value)] = value, hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        return known[id(value)][1]

    return hashlib.sha256(describe((version("optimum-ckpt"), *values)).encode(errors="backslashreplace")).hexdigest()

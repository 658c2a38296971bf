"""The examples in the README and docs."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if path.exists()}
needs_manual = pytest.mark.skipif(not PAGES, reason="the tests were copied without the docs")


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    """The words after each `optimum-cli`."""
    return [shlex.split(line, comments=True) for line in re.findall(r"^optimum-cli (.*)", text, re.MULTILINE)]

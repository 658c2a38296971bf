"""The README's commands run as written, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from .support.llama_cpp import VOCABULARY, byte_level_tokenizer
from .support.models import tiny_model
from .support.neuron import save_neuron
from .support.outputs import cli

ROOT = Path(__file__).parent.parent
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if path.exists()]
pytestmark = pytest.mark.skipif(not PAGES, reason="the tests were copied without the docs")


def test_the_readmes_commands(tmp_path):
    step = tmp_path / "run/checkpoint-500"
    model = tiny_model(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96)
    save_neuron(step, model.state_dict(), model.config.to_diff_dict(), tp=2)
    byte_level_tokenizer("qwen2").save_pretrained(step)
    (step / "trainer_state.json").write_text('{"global_step": 500, "best_global_step": 500}')
    commands = re.findall(r"^optimum-cli (.*)", PAGES[0].read_text(), re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        run = cli(*shlex.split(command, comments=True), cwd=tmp_path)
        assert run.returncode == 0, (command, run.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

"""The manual's examples run as written and in order, and its links lead somewhere."""

import os
import re
import shutil

import peft
import pytest
import transformers

import optimum_ckpt

from .support.hub import local_hub
from .support.llama_cpp import VOCABULARY, byte_level_tokenizer
from .support.manual import PAGES, blocks, commands, needs_manual
from .support.models import tiny_model
from .support.neuron import save_neuron
from .support.outputs import cli
from .support.training import ARGUMENTS, DATA

pytestmark = needs_manual
# Other tests run the first three, and onebitllms needs a GPU.
ELSEWHERE = ("s3://", "examples/custom_model", "TorchTrainer", "from onebitllms")


def new_model():
    return tiny_model(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128)


def save_step(step):
    model = new_model()
    save_neuron(step, model.state_dict(), model.config.to_diff_dict(), tp=2)
    byte_level_tokenizer("qwen2").save_pretrained(step)
    (step / "trainer_state.json").write_text('{"global_step": 500, "best_global_step": 500}')


def prepare(page, folder):
    """The files that the page takes for granted."""
    if page == "lora.md":
        new_model().save_pretrained(base := folder / "Qwen/Qwen3-8B")
        settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
        adapted.save_pretrained(folder / "run/checkpoint-500")
        return
    save_step(folder / "run/checkpoint-500")
    if page == "export.md":
        for run in ("runs/sft", "runs/sft/large"):
            shutil.copytree(folder / "run", folder / run)
    if page == "commands.md":
        optimum_ckpt.quantize(folder / "run/checkpoint-500", folder / "model-fp8", scheme="fp8")


def training_script():
    """The names that a training script would have."""
    args = transformers.TrainingArguments("trained", **ARGUMENTS | {"save_strategy": "steps", "save_steps": 6})
    classes = {name: getattr(transformers, name) for name in ("Trainer", "AutoModelForCausalLM")}
    return classes | {"model": new_model(), "args": args, "data": DATA}


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"{name}.md" for name in ["commands", "export", "gguf", "lora", "quantization", "training"])],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(page, tmp_path)
    names, count = training_script(), 0
    with local_hub(tmp_path / "hf") as hub:
        for language, text in blocks(page):
            if any(sign in text for sign in ELSEWHERE):
                continue
            if language == "yaml":
                (tmp_path / "export.yaml").write_text(text)
            if language == "python":
                exec(text, names)
                count += 1
            for words in commands(text):
                run = cli(*words, env=os.environ | hub.environment)
                assert run.returncode == 0, (words, run.stderr)
                count += 1
    assert count > 1


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

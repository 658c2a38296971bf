"""`ckpt consolidate`, `neuron consolidate` and `ckpt quantize`."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import optimum_ckpt

from .arguments import add_lora_options, add_quantizing_options, add_reading_options, add_writing_options
from .base import Command
from .terminal import format_bytes, format_layout, progress_display, say

if TYPE_CHECKING:
    from ..api.writing import Conversion


class WritingCommand(Command):
    CALL: str  # the API function

    def execute(self, **arguments: Any) -> None:
        with progress_display(self.args.quiet) as progress:
            result = getattr(optimum_ckpt, self.CALL)(**arguments, progress=progress)
        self.report(result)

    def show(self, result: "Conversion") -> None:
        for line in summary(result):
            say(line)


class ConsolidateCommand(WritingCommand):
    """Join a training checkpoint into a model, or an adapter, that from_pretrained loads.

    Examples:
      optimum-cli ckpt consolidate run/checkpoint-500 model
      optimum-cli ckpt consolidate run/checkpoint-500 model --dtype bf16 --config Qwen/Qwen3-8B
    """

    CALL = "consolidate"

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder or file, or a Hub id")
        parser.add_argument("output", metavar="OUTPUT", nargs="?", default=None, help="default: the checkpoint folder")
        add_reading_options(parser)
        add_lora_options(parser, merges=False)
        add_writing_options(parser)


class NeuronConsolidateCommand(WritingCommand):
    """Join the shards of a Neuron checkpoint into a model, or an adapter, that from_pretrained loads.

    Examples:
      optimum-cli neuron consolidate run/checkpoint-500
      optimum-cli neuron consolidate run/checkpoint-500/shards model -f pytorch
    """

    CALL = "consolidate"

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("source", metavar="CHECKPOINT_DIR", help="the checkpoint folder, or its shards/")
        parser.add_argument("output", metavar="OUTPUT_DIR", nargs="?", default=None, help="default: CHECKPOINT_DIR")
        add_reading_options(parser)
        add_lora_options(parser, merges=False)
        add_writing_options(parser, ask_to_overwrite=False)


class QuantizeCommand(WritingCommand):
    """Quantize a training checkpoint in one pass. Without --scheme, a model whose config says BitNet gets bitnet.

    Examples:
      optimum-cli ckpt quantize run/checkpoint-500 model-1bit --scheme bitnet
      optimum-cli ckpt quantize run/checkpoint-500 model-int4 --scheme w4a16 --ignore 'layers.0'
      optimum-cli ckpt quantize run/checkpoint-500 model.gguf --scheme q8_0
    """

    CALL = "quantize"

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder or file, or a Hub id")
        parser.add_argument("output", metavar="OUTPUT", nargs="?", default=None, help="default: SOURCE-quantized")
        add_quantizing_options(parser)
        add_reading_options(parser)
        add_lora_options(parser, merges=True)
        add_writing_options(parser)


def summary(result: "Conversion") -> list[str]:
    layout = f" ({format_layout(result.parallelism)})" if result.parallelism else ""
    kind = f"{result.scheme or result.dtype or ''} model".strip()
    if result.adapters:
        kind = f"LoRA adapter ({', '.join(result.adapters)}), not a full model"
    if steps := getattr(result, "averaged_steps", None):
        kind += f", the mean of steps {', '.join(map(str, steps))}"
    verb, took = ("Would write", "") if result.dry_run else ("Wrote", f" in {result.seconds:.1f} s")
    return [
        f"Read {result.source}: {result.source_format} checkpoint{layout}",
        f"{verb} {result.output}: {kind}, {result.tensors:,} tensors, {format_bytes(result.bytes)}{took}",
        *(f"  - {note}" for note in result.notes),
        *([f"Uploaded to {url}"] if (url := getattr(result, "url", None)) else []),
    ]

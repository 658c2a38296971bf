"""`ckpt inspect`."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import optimum_ckpt

from .arguments import add_reading_options
from .base import Command
from .terminal import format_bytes, format_layout, print_table, say

if TYPE_CHECKING:
    from ..api.inspection import Inspection

MOST_METRICS = 4


class InspectCommand(Command):
    """Describe a checkpoint, or list the steps of a run. Only metadata is read.

    Examples:
      optimum-cli ckpt inspect run/checkpoint-500 --tensors
      optimum-cli ckpt inspect run --json
    """

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("source", metavar="SOURCE", help="a checkpoint or run folder, a file, or a Hub id")
        parser.add_argument("--tensors", action="store_true", help="list every tensor")
        add_reading_options(parser)

    def execute(self, **arguments: Any) -> None:
        self.report(optimum_ckpt.inspect_checkpoint(**arguments))

    def show(self, result: "Inspection") -> None:
        if result.steps:
            metrics = list(dict.fromkeys(name for step in result.steps for name in step.metrics))[:MOST_METRICS]
            rows = [
                [
                    str(step.step),
                    step.name,
                    *(f"{step.metrics[name]:.4g}" if name in step.metrics else "" for name in metrics),
                    ("complete" if step.complete else f"incomplete: {step.problem}") + (", best" if step.best else ""),
                ]
                for step in result.steps
            ]
            print_table(rows, ["Step", "Name", *metrics, "State"])
            say("")
        print_table([[name, str(value)] for name, value in _facts(result) if value not in (None, "")])
        if result.tensors:
            say("")
            print_table([[t.name, t.dtype, str(t.shape)] for t in result.tensors], ["Tensor", "Dtype", "Shape"])


def _facts(result: "Inspection") -> list[tuple[str, object]]:
    total = sum(result.dtypes.values())
    contents = [
        ("Parameters", f"{result.parameters:,} in {result.tensor_count:,} tensors"),
        ("Dtypes", ", ".join(f"{name} ({count / (total or 1):.1%})" for name, count in result.dtypes.items())),
        ("Size", format_bytes(result.bytes)),
    ]
    return [
        ("Checkpoint", result.source),
        ("Format", result.format),
        ("Layout", format_layout(result.parallelism)),
        ("Step", result.step),
        ("Architecture", result.architecture),
        *(contents if result.tensor_count else []),
        *(
            (
                "Adapter",
                f"{each.name}: {each.method}, rank {each.rank}, alpha {each.alpha or 'unknown'}, on {each.targets}",
            )
            for each in result.adapters
        ),
        ("Quantization", result.quantization),
        ("Complete", "yes" if result.complete else "no"),
        *(("Problem", problem) for problem in result.problems),
        *(("Note", note) for note in result.notes),
    ]

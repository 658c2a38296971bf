"""The command groups `ckpt` and `neuron`."""

from importlib.util import find_spec

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

from .convert import ConsolidateCommand, NeuronConsolidateCommand, QuantizeCommand
from .export import ExportCommand
from .inspect import InspectCommand
from .verify import VerifyCommand

NEURON_CONSOLIDATE = CommandInfo("consolidate", "Join Neuron shards into a loadable model.", NeuronConsolidateCommand)


class CkptCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo("ckpt", "Turn training checkpoints into deployable models.")
    SUBCOMMANDS = (
        CommandInfo("consolidate", "Join any checkpoint into a loadable model.", ConsolidateCommand),
        CommandInfo("quantize", "Quantize any checkpoint in one pass.", QuantizeCommand),
        CommandInfo("export", "Turn a step of a run into a release.", ExportCommand),
        CommandInfo("inspect", "Describe a checkpoint, or list a run's steps.", InspectCommand),
        CommandInfo("verify", "Check a model, alone or against its source.", VerifyCommand),
    )


class NeuronCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo("neuron", "Work with AWS Neuron checkpoints.")
    SUBCOMMANDS = (NEURON_CONSOLIDATE,)


def neuron_commands() -> list[type[BaseOptimumCLICommand]]:
    """Our `neuron` group, unless optimum-neuron has one: a second would break optimum-cli, so we join theirs."""
    if find_spec("optimum.commands.register.register_neuron") is None:
        return [NeuronCommand]
    from optimum.commands.neuron.base import NeuronCommand as theirs

    others = [command for command in theirs.SUBCOMMANDS if command.name != NEURON_CONSOLIDATE.name]
    theirs.SUBCOMMANDS = tuple(sorted([*others, NEURON_CONSOLIDATE], key=lambda command: command.name))
    return []

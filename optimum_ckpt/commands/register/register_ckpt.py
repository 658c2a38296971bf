"""Hooks our commands into optimum-cli, which imports this file as `optimum.commands.register.register_ckpt`.

The folder is part of a namespace package, so it must never have an `__init__.py`.
"""

from optimum_ckpt.commands.groups import CkptCommand, neuron_commands

REGISTER_COMMANDS = [CkptCommand, *neuron_commands()]

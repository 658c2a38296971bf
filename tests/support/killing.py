"""Runs the real command until it kills itself at a chosen call."""

import signal
import subprocess
import sys
from functools import partial

from .outputs import without_noise

CODE = """
import importlib, itertools, os
from optimum.commands.optimum_cli import main

module, path = {target!r}.split(":")
owner, (*owners, name) = importlib.import_module(module), path.split(".")
for each in owners:
    owner = getattr(owner, each)
real, calls = getattr(owner, name), itertools.count(1)

def counted(*arguments, **options):
    if next(calls) == {call}:
        os.kill(os.getpid(), {number})
    return real(*arguments, **options)

setattr(owner, name, counted)
main()
"""


def signalled(*words, at, call=1, number=signal.SIGKILL, **options):
    """`at` names a function, as in "os:fsync"; the signal comes just before its `call`-th call."""
    command = [sys.executable, "-c", CODE.format(target=at, call=call, number=int(number)), *map(str, words)]
    # A shell's background jobs ignore SIGINT.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return without_noise(subprocess.run(command, capture_output=True, text=True, preexec_fn=restore, **options))

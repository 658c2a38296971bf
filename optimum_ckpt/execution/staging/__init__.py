"""Makes an output appear whole or not at all.

Files are first written out of sight, then committed: the old entry points go first and the new ones come last, so
that whatever a kill leaves between the two does not load.
"""

from contextlib import AbstractContextManager
from pathlib import Path

from ...core.remote import RemotePath
from .base import Staging
from .local import claim_folder
from .remote import claim_prefix


def claim(output: Path) -> AbstractContextManager[Staging]:
    """The output's staging area, which no other run can use meanwhile, and which is removed afterwards."""
    return claim_prefix(output) if isinstance(output, RemotePath) else claim_folder(output)

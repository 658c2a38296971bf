"""Messages from inside training."""

import logging
import sys

from tqdm import tqdm

logger = logging.getLogger("optimum_ckpt.training")


def announce(message: str) -> None:
    """Logs at INFO. Most training scripts set up no logging, and would never see that; there it is printed."""
    if logger.hasHandlers() or logger.getEffectiveLevel() > logging.WARNING:
        logger.info(message)
    else:
        tqdm.write(message, file=sys.stderr)

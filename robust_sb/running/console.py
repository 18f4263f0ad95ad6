"""What a run tells its user."""

import logging
import sys

from speechbrain.utils.distributed import if_main_process

logger = logging.getLogger(__name__)


def say(message: str) -> None:
    """Print, whether or not the recipe has set up logging. Its log file gets a copy."""
    if if_main_process():
        print(f"robust-sb: {message}", file=sys.stderr, flush=True)
        logger.debug("%s", message)

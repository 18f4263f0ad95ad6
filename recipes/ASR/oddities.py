"""Names the utterances that the recipe runs but from which it can learn little or nothing."""

import logging
from collections.abc import Iterable, Sequence

from torch import Tensor

from robust_sb.core.ctc import frames_needed

logger = logging.getLogger(__name__)

SHOWN = 10


def find_oddities(wav: Tensor, num_frames: int, tokens: Sequence[int]) -> list[str]:
    """What is odd about one utterance, given its number of encoder frames."""
    checks = {
        "empty audio": len(wav) == 0,
        "digital silence": len(wav) > 0 and not wav.any(),
        "audio of one frame at most": len(wav) > 0 and num_frames <= 1,
        "empty transcript": not tokens,
        "transcript too long for its audio": frames_needed(tokens) > num_frames,
    }
    return [kind for kind, found in checks.items() if found]


def log_ids(what: str, ids: Iterable[str]) -> None:
    """Show the count and the first few IDs. The log file, which keeps DEBUG lines, gets all."""
    ids = sorted(ids)
    if ids:
        more = " (log.txt has the rest)" if len(ids) > SHOWN else ""
        logger.warning("%s, %d in all: %r%s", what, len(ids), ids[:SHOWN], more)
        if more:
            logger.debug("%s: %r", what, ids)

"""What every search does at a step that has no token left to pick."""

import logging

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def is_dead_end(scores: Tensor) -> Tensor:
    """Where the scores on the last axis are no distribution: one is NaN or inf, or all are -inf."""
    return ~scores.amax(-1).isfinite()


def force_token(scores: Tensor, where: Tensor, token: int) -> Tensor:
    """Make ``token`` certain wherever ``where`` is True. Tokens lie on the last axis."""
    certain = scores.new_full(scores.shape[-1:], -torch.inf)
    certain[token] = 0
    return torch.where(where.unsqueeze(-1), certain, scores)


def warn_of_dead_ends(searcher: str, rows: Tensor) -> None:
    """Name the rows of the batch, given as a mask, in which a hypothesis met a dead end."""
    if rows.any():
        logger.warning(
            "%s ended a hypothesis early in rows %s of the batch: its scores held NaN or were all "
            "-inf, so no token was left to pick. Check the encoder's output and the weights for "
            "NaN, and any mask on the vocabulary.",
            searcher,
            rows.nonzero().flatten().tolist(),
        )

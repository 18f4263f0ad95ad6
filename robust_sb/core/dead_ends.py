"""What every search does at a step that has no token left to pick."""

from collections.abc import Callable

import torch
from torch import Tensor


def is_dead_end(scores: Tensor) -> Tensor:
    """Where the scores on the last axis are no distribution: one is NaN or inf, or all are -inf."""
    return ~scores.amax(-1).isfinite()


def force_token(scores: Tensor, where: Tensor, token: int) -> Tensor:
    """Make ``token`` certain wherever ``where`` is True. Tokens lie on the last axis."""
    certain = scores.new_full(scores.shape[-1:], -torch.inf)
    certain[token] = 0
    return torch.where(where.unsqueeze(-1), certain, scores)


def warn_of_dead_ends(say_once: Callable[[str, str], None], rows: Tensor) -> None:
    """Name the rows of the batch, given as a mask, in which a hypothesis met a dead end."""
    if rows.any():
        say_once(
            "dead end",
            f"ended a hypothesis early in rows {rows.nonzero().flatten().tolist()} of the batch: "
            "its scores held NaN or were all -inf, so no token was left to pick. Check the "
            "encoder's output and the weights for NaN, and any mask on the vocabulary. This is "
            "said once per model.",
        )

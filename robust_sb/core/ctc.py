"""When a CTC alignment exists."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.lengths import frame_mask

NEVER = -1e4  # A logit that no softmax notices and that fp16 can hold.


def frames_needed_by_row(tokens: Tensor, counts: Tensor) -> Tensor:
    """The fewest frames that CTC needs for each row: one a token, and a blank between repeats."""
    repeats = (tokens[:, 1:] == tokens[:, :-1]) & frame_mask(counts, tokens.size(1))[:, 1:]
    return counts + repeats.sum(1)


def frames_needed(tokens: Sequence[Any]) -> int:
    """The fewest frames that CTC needs for one sequence of any tokens.

    >>> frames_needed("hello")
    6
    """
    row = torch.tensor([[hash(token) for token in tokens]], dtype=torch.long, device="cpu")
    return int(frames_needed_by_row(row, torch.tensor([len(tokens)], device="cpu")))

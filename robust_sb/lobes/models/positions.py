"""Sinusoidal position tables that go on past their end. The stored table stays as it is."""

import math
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.lengths import is_capturing


def first_positions(table: Tensor, size: int) -> Tensor:
    """The first ``size`` rows of a ``[positions, features]`` table, computed where it has none."""
    stored, width = table.size(0), table.size(1)
    positions = torch.arange(size, device=table.device)
    pairs = torch.arange(0, width, 2, device=table.device).float()
    angles = positions.float().unsqueeze(1) * (pairs * (-math.log(10000.0) / width)).exp()
    computed = torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(table.dtype)
    is_stored = (positions < stored).unsqueeze(1)
    return torch.where(is_stored, table[positions.clamp(max=stored - 1)], computed)


def table_suffices(layer: Any, size: int, stored: int) -> bool:
    """Whether it is known that ``size`` positions are stored. If they are not, say so once."""
    if is_capturing():  # A branch on the size would bound the graph's input.
        return False
    if size > stored:
        layer._say_once(
            "positions",
            f"got {size} positions and stores {stored}, so it computes the rest. A model may do "
            "worse on input longer than it was trained on; if so, cut the input into pieces.",
        )
    return size <= stored

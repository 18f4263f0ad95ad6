"""The Transformer encoder, whose ``ffn_type="1dcnn"`` convolves over time, and its positions."""

import math
from typing import Any

import torch
from speechbrain.lobes.models.transformer import Transformer as stock
from torch import Tensor

from robust_sb.core.lengths import is_capturing
from robust_sb.swap.conversion import Robust
from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.registry import drop_in


@drop_in
class PositionalEncoding(Robust, stock.PositionalEncoding):
    """Positions for any length. ``max_len`` sets only the size of the table in a checkpoint.

    Example
    -------
    >>> PositionalEncoding(4, max_len=10)(torch.ones(2, 25, 4)).shape
    torch.Size([1, 25, 4])
    """

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
            if table_suffices(self, x.size(1), self.pe.size(1)):
                return self._stock_forward(x)
        return first_positions(self.pe[0], x.size(1)).unsqueeze(0)


@drop_in
class TransformerEncoderLayer(EncoderLayer, stock.TransformerEncoderLayer):
    """One layer of ``TransformerEncoder``."""


@drop_in
class TransformerEncoder(Encoder, stock.TransformerEncoder):
    """SpeechBrain's ``TransformerEncoder``, with ``fallback`` and ``length_aware``."""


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
        layer._warn_once(
            "positions",
            f"got {size} positions and stores {stored}, so it computes the rest. A model may do "
            "worse on input longer than it was trained on; if so, cut the input into pieces.",
        )
    return size <= stored

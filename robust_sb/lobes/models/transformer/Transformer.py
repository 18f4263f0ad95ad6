"""The Transformer encoder, whose ``ffn_type="1dcnn"`` convolves over time, and its positions."""

import torch
from speechbrain.lobes.models.transformer import Transformer as stock
from torch import Tensor

from robust_sb.lobes.models.positions import first_positions, table_suffices
from robust_sb.swap.conversion import Robust
from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.registry import drop_in


@drop_in
class PositionalEncoding(Robust, stock.PositionalEncoding):
    """Stock's, for any length. ``max_len`` sets only the size of the table in a checkpoint.

    Example
    -------
    >>> PositionalEncoding(4, max_len=10)(torch.ones(2, 25, 4)).shape
    torch.Size([1, 25, 4])
    """

    def forward(self, x: Tensor) -> Tensor:
        """As stock."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
            if table_suffices(self, x.size(1), self.pe.size(1)):
                return self._stock_forward(x)
        return first_positions(self.pe[0], x.size(1)).unsqueeze(0)


@drop_in
class TransformerEncoderLayer(EncoderLayer, stock.TransformerEncoderLayer):
    """One layer of ``TransformerEncoder``."""


@drop_in
class TransformerEncoder(Encoder, stock.TransformerEncoder):
    """Stock's, with ``fallback`` and ``length_aware``."""

"""Attention that stays finite when a query has nothing to attend to.

``RelPosMHAXL``, ``RoPEMHA`` and ``HyperMixing`` already do, and have no class here.
"""

from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import attention as stock
from torch import Tensor

from robust_sb.conversion import Robust, drop_in


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask.bool(), float("-inf"))


@drop_in
class MultiheadAttention(Robust, stock.MultiheadAttention):
    """Stock's, but a query whose keys are all masked gives zeros instead of NaN.

    That is every query of an empty row, and with dynamic chunks those deep in a row's padding.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        return_attn_weights: bool = True,
        pos_embs: Tensor | None = None,
    ) -> Any:
        """As stock."""
        blind = None  # [batch, queries]
        always_sees = self.att.bias_k is not None or self.att.add_zero_attn
        if key_padding_mask is not None and not always_sees:
            mask = _additive(key_padding_mask, query.dtype)
            if attn_mask is None:
                blind = (mask == float("-inf")).all(-1, keepdim=True)
                key_padding_mask = key_padding_mask.masked_fill(blind, 0)
            else:
                shape = (query.size(0), self.att.num_heads, query.size(1), key.size(1))
                attn_mask = _additive(attn_mask, query.dtype)
                mask = mask[:, None, None] + (
                    attn_mask if attn_mask.dim() == 2 else attn_mask.reshape(shape)
                )
                blind = (mask == float("-inf")).all(-1, keepdim=True)
                attn_mask = mask.masked_fill(blind, 0).expand(shape).flatten(0, 1).contiguous()
                key_padding_mask, blind = None, blind.any(1).squeeze(-1)
        result = super().forward(
            query, key, value, attn_mask, key_padding_mask, return_attn_weights, pos_embs
        )
        if blind is None:
            return result
        blind = blind.unsqueeze(-1)
        if isinstance(result, tuple):
            return tuple(part if part is None else torch.where(blind, 0, part) for part in result)
        return torch.where(blind, 0, result)


class _DecoderAttention(Robust):
    if TYPE_CHECKING:
        _stock_forward: Any

    def forward(
        self, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As stock, but an empty row attends to its first frame of padding."""
        return self._stock_forward(enc_states, enc_len.clamp(min=1), dec_states)


@drop_in
class ContentBasedAttention(_DecoderAttention, stock.ContentBasedAttention):
    """Stock's, finite on an empty row."""


@drop_in
class LocationAwareAttention(_DecoderAttention, stock.LocationAwareAttention):
    """Stock's, finite on an empty row."""


@drop_in
class KeyValueAttention(_DecoderAttention, stock.KeyValueAttention):
    """Stock's, finite on an empty row."""

"""Attention that stays finite when a query has nothing to attend to.

``RelPosMHAXL``, ``RoPEMHA`` and ``HyperMixing`` already do. The first is here for speed and export.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from speechbrain.nnet import attention as stock
from torch import Tensor

from robust_sb.core.lengths import is_plain_cpu
from robust_sb.core.packing import Packing
from robust_sb.kernels.attention import relative_attention, shifted
from robust_sb.kernels.dropout import quick
from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask.bool(), float("-inf"))


def _leaves_a_key_on_cpu(mask: Tensor) -> bool:
    return is_plain_cpu(mask) and mask.dtype == torch.bool and not mask.numpy().all(-1).any()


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
        if key_padding_mask is not None and attn_mask is None:
            always_sees = always_sees or _leaves_a_key_on_cpu(key_padding_mask)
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
        output, *weights = result if return_attn_weights else [result]
        blind = blind.unsqueeze(-1)
        # A clone keeps the memory layout, and with it the dropout mask that a seed gives next.
        output = output.clone().masked_fill_(blind, 0)
        return (output, weights[0].masked_fill(blind, 0)) if weights else output


@drop_in
class RelPosEncXL(Robust, stock.RelPosEncXL):
    """Stock's, in a form that ``torch.export`` can keep valid down to one frame."""

    def forward(self, x: Tensor) -> Tensor:
        """As stock."""
        if not torch.compiler.is_compiling():
            return super().forward(x)
        # Stock cuts a piece of time - 1 frames, and export would then rule out a time of 1 or 2.
        return super().forward(x.new_empty(1, x.size(1) + 2, x.size(2)))[:, 2:-2]


@drop_in
class RelPosMHAXL(Robust, stock.RelPosMHAXL):
    """Stock's values with fewer copies of the scores, and exportable down to one frame."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pos_embs: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        return_attn_weights: bool = True,
    ) -> Any:
        """As stock."""
        mask = key_padding_mask
        if attn_mask is None and mask is not None and _leaves_a_key_on_cpu(mask):
            # Stock copies the scores twice for a padding mask, but adds this kind in place.
            shape = (query.size(0), self.num_heads, query.size(1), key.size(1))
            attn_mask, mask = (
                _additive(mask, query.dtype).view(shape[0], 1, 1, -1).expand(shape),
                None,
            )
        return super().forward(query, key, value, pos_embs, mask, attn_mask, return_attn_weights)

    def rel_shift(self, x: Tensor) -> Tensor:
        """Turn scores by relative position into scores by key."""
        batch, heads, size, positions = x.shape
        if torch.compiler.is_compiling():
            queries = torch.arange(size, device=x.device)  # Stock's views would bind the length.
            index = queries + (size - 1 - queries).unsqueeze(1)
            return x.gather(3, index.expand(batch, heads, -1, -1))
        if not (is_plain_cpu(x) and x.is_contiguous() and positions == 2 * size - 1):
            return super().rel_shift(x)
        return shifted(x)

    def _attend_packed(
        self, x: Tensor, packing: Packing, mask: Tensor | None, pos_embs: Tensor, with_weights: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Self-attention that projects all frames at once, and each group's weights."""
        heads, longest = self.num_heads, packing.groups[0].size
        projected = F.linear(x, self.in_proj_weight).unflatten(2, (heads, 3, -1))
        positions = self.linear_pos(_middle(pos_embs[0], longest)).unflatten(1, (heads, -1))
        for_values = None if self.vbias is None else self.value_bias_weight
        biases = self.pos_bias_u, self.pos_bias_v, for_values
        outputs, weights = [], []
        for part, group in zip(packing.split(projected), packing.groups, strict=True):
            size, frames = group.size, group.frames
            hidden = None if mask is None else _additive(mask[:size, :size], part.dtype)
            if not frames.are_all(size):
                make = partial(_additive, frames.padding_mask(part).unsqueeze(1), part.dtype)
                padding = frames.cached(("additive", part.dtype), make)
                hidden = padding if hidden is None else padding + hidden
            y, own = relative_attention(
                part,
                biases,
                _middle(positions, size),
                self.scale,
                hidden,
                quick(self.dropout_att),
            )
            outputs.append(y.flatten(2))
            weights.append(own if with_weights else None)
        return self.out_proj(packing.join(outputs)), weights


def _middle(positions: Tensor, size: int) -> Tensor:
    """The relative positions of ``size`` frames, out of those of more."""
    return positions.narrow(0, len(positions) // 2 - size + 1, 2 * size - 1)


class _DecoderAttention(Robust):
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

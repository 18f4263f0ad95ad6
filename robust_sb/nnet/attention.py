"""Attention that stays finite when a query has nothing to attend to.

``RelPosMHAXL`` and ``RoPEMHA`` already do. With no gradient, all of them take long input a block of
queries at a time, and compute the attention weights only if those are read.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from speechbrain.nnet import attention as stock
from torch import Tensor

from robust_sb.core.lengths import is_plain_cpu
from robust_sb.fast import attention as kernels
from robust_sb.fast.deferred import Deferred, corner_of, rows_of
from robust_sb.fast.dropout import fast_dropout
from robust_sb.fast.packing import Packing
from robust_sb.fast.products import linear
from robust_sb.ragged.tensor import holds_ragged
from robust_sb.swap.conversion import Robust
from robust_sb.swap.packed import with_kernels
from robust_sb.swap.registry import drop_in


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask.bool(), float("-inf"))


def _with_a_key(mask: Tensor) -> tuple[Tensor, Tensor]:
    """An additive mask in which a query that had no key has them all, and which those are."""
    blind = (mask == float("-inf")).all(-1, keepdim=True)
    return mask.masked_fill(blind, 0), blind


def _is_long(module: torch.nn.Module, query: Tensor, key: Tensor) -> bool:
    return not holds_ragged((query, key)) and kernels.is_long(module, query, key)


def _leaves_a_key_on_cpu(mask: Tensor) -> bool:
    return is_plain_cpu(mask) and mask.dtype == torch.bool and not mask.numpy().all(-1).any()


@drop_in
class MultiheadAttention(Robust, stock.MultiheadAttention):
    """Attention in which a query whose keys are all masked gives zeros instead of NaN.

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
        if pos_embs is not None or not _is_long(self, query, key):
            masks = attn_mask, key_padding_mask
            return self._at_once(query, key, value, *masks, return_attn_weights, pos_embs)

        def attend(model: Any, inputs: Any, rows: slice, with_weights: bool) -> Any:
            mask = None if attn_mask is None else rows_of(attn_mask, rows)
            given = inputs[0][:, rows], *inputs[1:], mask, key_padding_mask
            return model._at_once(*given, with_weights, None)

        # Each block projects the keys anew, so blocks are as large as their masks allow.
        least, inputs = (
            kernels.LONG if attn_mask is None else kernels.LONG // 4,
            (query, key, value),
        )
        parts = kernels.blocks(query.size(1), len(key) * self.att.num_heads * key.size(1), least)
        output = torch.cat([attend(self, inputs, rows, False) for rows in parts], 1)
        if not return_attn_weights:
            return output
        twin, copies = copy.deepcopy(self), {id(x): x.clone() for x in set(inputs)}
        kept = [copies[id(x)] for x in inputs]
        keys = key.size(1) + (self.att.bias_k is not None) + self.att.add_zero_attn
        shape = len(query), query.size(1), keys
        return output, Deferred.of(shape, output, lambda rows: attend(twin, kept, rows, True)[1])

    def _at_once(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
        attn_mask, key_padding_mask, return_attn_weights, pos_embs = rest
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
                mask, blind = _with_a_key(mask)
                attn_mask = mask.expand(shape).flatten(0, 1).contiguous()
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
    """Relative positions, in a form that ``torch.export`` can keep valid down to one frame."""

    def forward(self, x: Tensor) -> Tensor:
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
        mask = key_padding_mask
        is_on_itself = query is key is value and pos_embs.shape[:2] == (1, 2 * key.size(1) - 1)
        if is_on_itself and _is_long(self, query, key):
            inputs = self._projected(query, self.linear_pos(pos_embs[0]), F.linear)
            y, weights = self._in_blocks(*inputs, attn_mask, mask)
            y = self.out_proj(y.flatten(2))
            return (y, weights) if return_attn_weights else y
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
        return kernels.shifted(x)

    def _attend_packed(
        self, x: Tensor, packing: Packing, mask: Tensor | None, pos_embs: Tensor, with_weights: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Self-attention that projects all frames at once, and each group's weights."""
        positions = with_kernels(self.linear_pos)(_middle(pos_embs[0], packing.groups[0].size))
        projected, to_place, positions = self._projected(x, positions, linear)
        outputs, weights = [], []
        for part, group in zip(packing.split(projected), packing.groups, strict=True):
            size, frames = group.size, group.frames
            if kernels.is_long(self, part):
                masks = None if mask is None else corner_of(mask, size), frames.padding_mask(part)
                y, own = self._in_blocks(part, to_place, _middle(positions, size), *masks)
                outputs.append(y.flatten(2))
                weights.append(own if with_weights else None)
                continue
            hidden = blind = None
            if not frames.are_all(size):
                make = partial(_additive, frames.padding_mask(part).unsqueeze(1), part.dtype)
                hidden = frames.cached(("additive", part.dtype), make)
            if mask is not None:
                pattern = _additive(corner_of(mask, size), part.dtype).unsqueeze(0)
                hidden, blind = _with_a_key(pattern if hidden is None else hidden + pattern)
            y, own = kernels.relative_attention(
                part,
                to_place,
                _middle(positions, size),
                self.scale,
                hidden,
                fast_dropout(self.dropout_att),
            )
            if blind is not None:  # A query with no key gives zeros, as in stock.
                y = y.masked_fill(blind.unsqueeze(2), 0)
                own = own.masked_fill(blind.unsqueeze(1), 0) if with_weights else own
            outputs.append(y.flatten(2))
            weights.append(own if with_weights else None)
        return with_kernels(self.out_proj)(packing.join(outputs)), weights

    def _projected(
        self, x: Tensor, positions: Tensor, product: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The first three arguments of ``relative_attention``. The product adds the biases."""
        heads = self.num_heads
        for_content = self.pos_bias_u.view(heads, -1)
        none = torch.zeros_like(for_content)
        for_values = none if self.vbias is None else self.value_bias_weight.view(heads, -1)
        bias = torch.cat([for_content, none, for_values], 1).flatten()
        parts = product(x, self.in_proj_weight, bias).unflatten(2, (heads, 3, -1))
        to_place = self.pos_bias_v.view(heads, -1) - for_content
        return parts, to_place, positions.unflatten(1, (heads, -1))

    def _in_blocks(
        self, parts: Tensor, to_place: Tensor, positions: Tensor, mask: Any, padding: Any
    ) -> tuple[Tensor, Tensor]:
        query, key, value = parts.unbind(3)
        content, place = ((q * self.scale).to(key.dtype) for q in (query, query + to_place))
        return kernels.relative_attention_in_blocks(
            (content, place, key, value), positions, mask, padding
        )


if hasattr(stock, "RoPEMHA"):

    @drop_in
    class RoPEMHA(Robust, stock.RoPEMHA):
        """Rotary attention. On long input, no mask is spread over every head and pair of frames."""

        def forward(
            self,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            key_padding_mask: Tensor | None = None,
            attn_mask: Tensor | None = None,
            pos_embs: Tensor | None = None,
            return_attn_weights: bool = True,
        ) -> Any:
            run = partial(super().forward, query, key, value)
            if _is_long(self, query, key):
                attend = partial(_masked_in_blocks, attn_mask, key_padding_mask)
                with kernels.Replacing(F.scaled_dot_product_attention, attend) as mode:
                    output = run(None, None, pos_embs, return_attn_weights)
                if mode.was_called:
                    return output
            return run(key_padding_mask, attn_mask, pos_embs, return_attn_weights)


def _masked_in_blocks(
    mask: Tensor | None, padding: Tensor | None, query: Tensor, key: Tensor, **kwargs: Any
) -> Tensor:
    """torch's attention on ``[rows, heads, n, width]``. Whatever is not 0 in a mask is hidden."""
    parts = []
    for rows in kernels.blocks(query.size(2), key[..., 0].numel(), kernels.LONG // 4):
        seen = None if padding is None else padding.logical_not().view(len(key), 1, 1, -1)
        if mask is not None:
            own = rows_of(mask, rows).logical_not()
            seen = own if seen is None else seen & own
        options: Any = kwargs | {"attn_mask": seen}
        parts.append(F.scaled_dot_product_attention(query[:, :, rows], key, **options))
    return torch.cat(parts, 2)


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
    """SpeechBrain's ``ContentBasedAttention``, finite on an empty row."""


@drop_in
class LocationAwareAttention(_DecoderAttention, stock.LocationAwareAttention):
    """SpeechBrain's ``LocationAwareAttention``, finite on an empty row."""


@drop_in
class KeyValueAttention(_DecoderAttention, stock.KeyValueAttention):
    """SpeechBrain's ``KeyValueAttention``, finite on an empty row."""

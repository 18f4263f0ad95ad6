"""An encoder layer's attention on a packed batch, with its weights only if they are wanted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_sb.core.deferred import Deferred, corner_of
from robust_sb.core.packing import Group, Packing
from robust_sb.kernels.blocks import LONG


def packed_attention(mixer: Any, packing: Packing, with_weights: bool) -> Any:
    """Stands in for ``mixer``, which an encoder layer calls with one tensor three times."""

    def attend(
        x: Tensor,
        *_: Any,
        attn_mask: Any = None,
        key_padding_mask: Any = None,
        pos_embs: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        if hasattr(mixer, "_attend_packed"):
            y, weights = mixer._attend_packed(x, packing, attn_mask, pos_embs, with_weights)
        else:
            pairs = zip(packing.split(x), packing.groups, strict=True)
            results = [_attend(mixer, *pair, attn_mask, with_weights) for pair in pairs]
            y, weights = packing.join([y for y, _ in results]), [w for _, w in results]
        return y, _padded(weights, packing) if with_weights else None

    return attend


def _attend(mixer: Any, x: Tensor, group: Group, mask: Tensor | None, with_weights: bool) -> Any:
    output = mixer(
        *(x, x, x),
        attn_mask=None if mask is None else corner_of(mask, group.size),
        key_padding_mask=None if group.frames.are_all(group.size) else group.frames.padding_mask(x),
        return_attn_weights=with_weights,
    )
    return output if isinstance(output, tuple) else (output, None)


def _padded(weights: list[Any], packing: Packing) -> Tensor | None:
    """The groups' weights in the shape that stock gives them."""
    if weights[0] is None:
        return None
    shape = (len(packing.frames), *weights[0].shape[1:-2], packing.size, packing.size)
    if packing.size > LONG and not weights[0].requires_grad:
        return Deferred.of(
            shape, weights[0], lambda rows: _joined(weights, packing, shape)[..., rows, :]
        )
    return _joined(weights, packing, shape)


def _joined(weights: list[Tensor], packing: Packing, shape: tuple[int, ...]) -> Tensor:
    if weights[0].shape == shape:
        return weights[0]
    if weights[0].is_cpu:  # NumPy's zeros cost nothing until they are written, and most never are.
        blank = np.zeros((*shape[:-1], shape[-1] * weights[0].element_size()), np.uint8)
        padded = torch.from_numpy(blank).view(weights[0].dtype)
    else:
        padded = weights[0].new_zeros(shape)
    for own, group in zip(weights, packing.groups, strict=True):
        padded[group.rows, ..., : group.size, : group.size] = own
    return padded

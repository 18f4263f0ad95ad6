"""Self-attention with relative positions, on one group of a packed batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def shifted(scores: Tensor) -> Tensor:
    """Contiguous scores by position, ``[..., queries, queries + keys - 1]``, viewed by key."""
    queries, positions = scores.shape[-2:]
    # Each query's keys start one position before the last query's, which a stride can say.
    strides = (*scores.stride()[:-2], max(positions - 1, 1), 1)
    shape = (*scores.shape[:-1], positions - queries + 1)
    return scores.as_strided(shape, strides, scores.storage_offset() + queries - 1)


def relative_attention(
    parts: Tensor,
    to_place: Tensor,
    positions: Tensor,
    scale: float,
    mask: Tensor | None,
    dropout: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The output, ``[rows, n, heads, width]``, and the weights, ``[rows, heads, n, n]``.

    Arguments
    ---------
    parts : queries for content, keys and values, with their biases, ``[rows, n, heads, 3, width]``
    to_place : what turns a query for content into one for position, ``[heads, width]``
    positions : ``[2n - 1, heads, width]``
    mask : added to the scores, which it must broadcast to as ``[rows, n, n]``
    """
    rows, size, heads, _, width = parts.shape
    content, key, value = parts.permute(3, 2, 0, 1, 4).reshape(3, heads, rows * size, width)
    place = content + to_place.view(heads, 1, width)
    by_place = torch.bmm(place, positions.permute(1, 2, 0))
    scores = torch.baddbmm(
        shifted(by_place.view(heads * rows, size, -1)),
        content.reshape(-1, size, width),
        key.reshape(-1, size, width).mT,
        beta=scale,
        alpha=scale,
    ).view(heads, rows, size, size)
    del by_place
    if mask is not None:
        scores += mask
    weights = dropout(scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32)))
    y = torch.bmm(weights.flatten(0, 1), value.reshape(-1, size, width))
    return y.view(heads, rows, size, width).permute(1, 2, 0, 3), weights.transpose(0, 1)

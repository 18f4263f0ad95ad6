"""Self-attention with relative positions, on one group of a packed batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def shifted(scores: Tensor) -> Tensor:
    """A view of contiguous scores by relative position, ``[..., n, 2n - 1]``, as scores by key."""
    size, positions = scores.shape[-2:]
    # Each query's keys start one position before the last query's, which a stride can say.
    strides = (*scores.stride()[:-2], positions - 1, 1)
    return scores.as_strided(
        (*scores.shape[:-1], size), strides, scores.storage_offset() + size - 1
    )


def relative_attention(
    parts: tuple[Tensor, Tensor, Tensor],
    biases: tuple[Tensor, Tensor],
    positions: Tensor,
    scale: float,
    mask: Tensor | None,
    dropout: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The output, ``[rows, n, heads, width]``, and the weights, ``[rows, heads, n, n]``.

    Arguments
    ---------
    parts : queries, keys and values, each ``[rows, n, heads, width]``
    biases : what is added to the queries for content and for position, each ``[heads, width]``
    positions : ``[2n - 1, heads, width]``
    mask : added to the scores, which it must broadcast to as ``[rows, n, n]``
    """
    rows, size, heads, width = parts[0].shape
    query, key, value = (part.permute(2, 0, 1, 3) for part in parts)  # Heads, then rows.
    content, place = (query + bias[:, None, None] for bias in biases)
    by_place = torch.bmm(place.reshape(heads, -1, width), positions.permute(1, 2, 0))
    scores = torch.baddbmm(
        shifted(by_place.view(heads * rows, size, -1)),
        content.flatten(0, 1),
        key.flatten(0, 1).mT,
        beta=scale,
        alpha=scale,
    ).view(heads, rows, size, size)
    del by_place
    if mask is not None:
        scores = scores + mask
    weights = dropout(scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32)))
    y = torch.bmm(weights.flatten(0, 1), value.flatten(0, 1)).view(heads, rows, size, -1)
    return y.permute(1, 2, 0, 3), weights.transpose(0, 1)

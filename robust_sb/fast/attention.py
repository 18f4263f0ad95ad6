"""Attention with relative positions, and on long input a block of queries at a time."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_sb.core.lengths import is_capturing
from robust_sb.fast.deferred import Deferred, rows_of

LONG = 1024  # Frames. Up to this many, all the scores are computed at once.
_SCORES = 1 << 22  # In a block. For more, the allocator would fetch new pages each time.
_LEAST_QUERIES = 16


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


def is_long(module: torch.nn.Module, *inputs: Tensor) -> bool:
    """Whether ``module`` may work in blocks: its inputs are long, and it keeps no gradient.

    In training mode, blocks would change the draws of dropout.
    """
    if is_capturing() or module.training or min(x.size(1) for x in inputs) <= LONG:
        return False
    tensors = *inputs, *module.parameters()
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def blocks(queries: int, scores_of_one: int, least: int = _LEAST_QUERIES) -> Iterator[slice]:
    """The queries of each block."""
    step = max(least, _SCORES // max(scores_of_one, 1))
    return (slice(start, min(start + step, queries)) for start in range(0, queries, step))


def relative_attention_in_blocks(
    parts: tuple[Tensor, Tensor, Tensor, Tensor],
    positions: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, ``[rows, n, heads, width]``, and the deferred weights, ``[rows, heads, n, n]``.

    Arguments
    ---------
    parts : scaled queries for content and position, keys and values, ``[rows, n, heads, width]``
    positions : ``[2n - 1, heads, width]``
    mask : ``[n, n]`` or ``[rows * heads, n, n]``. It is added, or true where a key is hidden
    padding : ``[rows, n]``, true where a key is hidden
    """
    content, place, key, value = (part.transpose(1, 2).contiguous() for part in parts)
    rows, heads, size, _ = key.shape
    positions = positions.permute(1, 0, 2).contiguous()

    wide = torch.promote_types(key.dtype, torch.float32)
    hidden = None if padding is None or not padding.any() else padding.view(rows, 1, 1, size)

    def offsets(queries: slice) -> Tensor:
        """What is added to the scores by content: those by position, and the masks."""
        start, stop, _ = queries.indices(size)
        scores = shifted(place[:, :, queries] @ positions[:, size - stop : 2 * size - start - 1].mT)
        if mask is not None:
            own = rows_of(mask, queries)
            own = own if own.dim() == 2 else own.reshape(-1, heads, stop - start, size)
            scores = scores.masked_fill_(own, -inf) if own.dtype == torch.bool else scores.add_(own)
        return scores if hidden is None else scores.masked_fill_(hidden, -inf)

    def weigh(queries: slice) -> Tensor:
        added = offsets(queries)
        weights = (content[:, :, queries] @ key.mT + added).softmax(-1, wide)
        return weights.masked_fill_(added == -inf, 0)  # A query that has no key would get NaN.

    y = torch.empty_like(value)
    for queries in blocks(size, rows * heads * size):
        y[:, :, queries] = F.scaled_dot_product_attention(
            content[:, :, queries], key, value, offsets(queries), scale=1.0
        )
    return y.transpose(1, 2), Deferred.of(
        (rows, heads, size, size), key.new_empty(0, dtype=wide), weigh
    )


class Replacing(TorchFunctionMode):
    """Within this, ``replacement`` is called in place of one of torch's functions."""

    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.replacement, self.was_called = function, replacement, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_called |= func is self.function
        return (self.replacement if func is self.function else func)(*args, **kwargs or {})

"""Attention on long input, a block of queries at a time, so that memory follows the length."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_sb.core.deferred import Deferred, rows_of
from robust_sb.core.lengths import is_capturing
from robust_sb.kernels.relative_scores import shifted

LONG = 1024  # Frames. Up to this many, all the scores are computed at once.
_SCORES = 1 << 22  # In a block. For more, the allocator would fetch new pages each time.
_LEAST_QUERIES = 16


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

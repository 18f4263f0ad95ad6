"""The padding of a batch on a CPU, as one slice for each row.

``masked_fill`` visits every entry, one at a time. NumPy touches only the padding, in blocks.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_sb.compat.torch_internals import has_memory
from robust_sb.core.lengths import frame_mask, is_eager
from robust_sb.core.padding import extend

_LEAST_IN_A_ROW = 2048  # Values. For fewer, a slice for each row is the slower way.
_AS_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # NumPy has no bfloat16.


def repays_slicing(x: Tensor, rows: int) -> bool:
    """Whether ``x`` is a batch of floats that is worth slicing, and that may be."""
    if x.numel() < _LEAST_IN_A_ROW * rows or not x.is_cpu:
        return False
    return is_eager() and has_memory(x) and x.element_size() > 1 and x.is_floating_point()


class Tails(NamedTuple):
    """The rows lie along ``batch_dim``, and each ends after its count along ``dim``."""

    batch_dim: int
    dim: int
    counts: Sequence[int]

    def are_zero(self, x: Tensor) -> bool:
        return not any(tail.any() for tail in self._of(x, True))

    def are_moderate(self, x: Tensor) -> bool:
        """Whether the padding is finite, and so small that no sum of squares overflows."""
        is_read = x.element_size() > 2
        return is_read and all(np.abs(t).max(initial=0) < 1e6 for t in self._of(x, True))

    def set_to(self, x: Tensor, value: float) -> Tensor:
        """Write ``value`` into the padding of ``x``, unseen by autograd."""
        bits = x.new_tensor(value).view(_AS_INTEGERS[x.element_size()]).item() if value else 0
        for tail in self._of(x, False):
            tail[...] = bits
        return x

    def filled(self, x: Tensor, value: float) -> Tensor:
        """As ``masked_fill`` of the padding. The result keeps the order in memory."""
        is_followed = x.requires_grad and torch.is_grad_enabled()
        return _Fill.apply(x, self, value) if is_followed else self.set_to(x.clone(), value)

    def padded(self, x: Tensor, left: int, size: int, edges: Sequence[Tensor]) -> Tensor:
        """The rows' own frames from place ``left`` of ``size``, with zeros or ``edges`` round them.

        ``edges`` are the rows, places and source frames of what is copied, as by reflection.
        """
        return _Pad.apply(x, self, left, size, edges)

    def end_to_end(self, x: Tensor) -> Tensor:
        """The rows' own frames as one row."""
        return _join(x, self, None)

    def apart(self, x: Tensor, size: int) -> Tensor:
        """The reverse of ``end_to_end``, with zeros in the padding."""
        return _join(x, self, size)

    def _of(self, x: Tensor, as_floats: bool) -> Iterator[np.ndarray]:
        """Each row's padding as a NumPy view: of floats, where -0 is 0, or else of their bits."""
        x = x.detach().resolve_neg()
        if not as_floats or x.dtype == torch.bfloat16:
            x = x.view(_AS_INTEGERS[x.element_size()])
        rows = x.movedim((self.batch_dim, self.dim), (0, 1)).numpy()
        return (rows[row, count:] for row, count in enumerate(self.counts))


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tails: Tails, value: float) -> Tensor:
        ctx.tails = tails
        return tails.set_to(x.clone(), value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return without_padding(grad, ctx.tails), None, None


class _Pad(torch.autograd.Function):
    """Padding with one copy in each pass, where a gather and a mask make two slower ones."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tails: Tails, left: int, size: int, edges: Any) -> Tensor:
        ctx.plan, dim = (tails, left, x.size(tails.dim), edges), tails.dim
        y = x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])
        y.narrow(dim, 0, left).zero_()
        y.narrow(dim, left, x.size(dim)).copy_(x)
        tails.set_to(y.narrow(dim, left, size - left), 0)
        y.movedim(dim, 1)[edges[0], edges[1]] = x.movedim(dim, 1)[edges[0], edges[2]]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tails, left, size, (rows, places, sources) = ctx.plan
        own, dim = grad.narrow(tails.dim, left, size), tails.dim
        own = tails.filled(own, 0) if has_memory(own) else without_padding(own, tails)
        own.movedim(dim, 1).index_put_((rows, sources), grad.movedim(dim, 1)[rows, places], True)
        return own, None, None, None, None


def without_padding(grad: Tensor, tails: Tails) -> Tensor:
    """A gradient with zeros in its padding. It mostly has them, and is then not copied."""
    if not repays_slicing(grad, len(tails.counts)):
        counts = torch.tensor(tails.counts, device="cpu")
        own = frame_mask(counts, grad.size(tails.dim))[(..., *[None] * (grad.dim() - 2))]
        return grad.masked_fill(~own.movedim((0, 1), (tails.batch_dim, tails.dim)), 0)
    is_done = not torch.is_grad_enabled() and tails.are_zero(grad)
    return grad if is_done else tails.filled(grad, 0)


class _Join(torch.autograd.Function):
    """Rows end to end, or with a ``size`` apart again. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tails: Tails, size: int | None) -> Tensor:
        batch_dim, dim, counts = ctx.tails = tails
        ctx.size = x.size(dim) if size is None else None
        if size is None:
            return _joined(x, tails, None)
        shape = list(x.shape)
        shape[batch_dim], shape[dim] = len(counts), size
        y = tails.set_to(x.new_empty(shape), 0)
        for row, own in zip(y.split(1, batch_dim), x.split(list(counts), dim), strict=True):
            row.narrow(dim, 0, own.size(dim)).copy_(own)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _join(grad, ctx.tails, ctx.size), None, None


def _join(x: Tensor, tails: Tails, size: int | None) -> Tensor:
    return (_Join.apply if repays_slicing(x, len(tails.counts)) else _joined)(x, tails, size)


def _joined(x: Tensor, tails: Tails, size: int | None) -> Tensor:
    """``_Join`` in torch's own operators, whose backward pass makes more copies."""
    batch_dim, dim, counts = tails
    if size is None:
        rows = zip(x.split(1, batch_dim), counts, strict=True)
        return torch.cat([row.narrow(dim, 0, count) for row, count in rows], dim)
    return torch.cat([extend(row, dim, size) for row in x.split(list(counts), dim)], batch_dim)

"""The gating unit's norm, padding, convolution and product, a cache-sized block at a time.

Only the result is allocated at full size, and padding frames are skipped.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.core.lengths import fill_padding
from robust_sb.core.padding import Geometry, pad, source_frames
from robust_sb.kernels.convolution import correlate, depthwise, weight_gradients, without_autocast

# Of padded input. Smaller blocks spend their time preparing the kernel, and larger ones leave the
# cache. Training keeps every block anyway, and makes three times the calls.
BLOCK_ELEMENTS = 400_000
TRAINING_BLOCK_ELEMENTS = 1_400_000


class Block(NamedTuple):
    """A rectangle of the output, and the padded frames that the kernel slides over for it."""

    rows: slice
    frames: slice
    sources: Tensor  # The input frames to normalise, counted in half-width frames.
    spread: Tensor | None  # Each padded frame's place among them, unless they are one to one.
    zeros: Tensor | None  # The padded frames that are zero instead.
    unused: Tensor | None  # The block's frames that lie past their row's end.


class Job(NamedTuple):
    """All that one call needs besides the tensors that it differentiates."""

    counts: tuple[int, ...]
    geometry: Geometry
    fallback: str
    eps: float
    block_elements: int


def gate(
    x: Tensor,
    weights: tuple[Tensor, ...],
    eps: float,
    geometry: Geometry,
    fallback: str,
    num_frames: Tensor | None = None,
) -> Tensor:
    """Multiply the first half of the channels by the normalised and convolved second half.

    ``weights`` are the norm's weight and bias, then the convolution's. ``geometry`` must keep the
    number of frames. The result is zero past each row's end.
    """
    size = x.size(1)
    counts = [size] * len(x) if num_frames is None else [min(n, size) for n in num_frames.tolist()]
    job = partial(Job, tuple(counts), geometry, fallback, eps)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Gate.apply(job(TRAINING_BLOCK_ELEMENTS), x.contiguous(), *weights)
    return _forward(job(BLOCK_ELEMENTS), (x.contiguous(), *weights))


def _positions(flags: np.ndarray) -> Tensor | None:
    return torch.from_numpy(np.flatnonzero(flags)) if flags.any() else None


@lru_cache(maxsize=64)  # Every layer of an encoder asks for the same plans, one for each group.
def _plan(job: Job, size: int, channels: int) -> tuple[list[Block], Tensor | None]:
    """The blocks, and all the frames that lie past their row's end."""
    num_frames = torch.tensor(job.counts, device="cpu")
    index, keep = (t.numpy() for t in source_frames(num_frames, size, job.geometry, job.fallback))
    counts = num_frames.numpy()[:, None]
    index, past_end = index + np.arange(len(counts))[:, None] * size, np.arange(size) >= counts
    overlap = job.geometry.window - 1
    budget = max(job.block_elements // channels, 4 * overlap)
    step = max(budget // (size + overlap), 1)
    blocks = []
    for row in range(0, len(counts), step):
        rows = slice(row, row + step)
        longest = max(job.counts[rows])
        pieces = max(round(longest / budget), 1)
        for piece in range(pieces if longest else 0):
            start, stop = piece * longest // pieces, (piece + 1) * longest // pieces
            sources, kept = (a[rows, start : stop + overlap].ravel() for a in (index, keep))
            sources = np.where(kept, sources, sources[kept][0])  # Padding is never read.
            zeros, unused = _positions(~kept), _positions(past_end[rows, start:stop])
            spread = None
            distinct, places = np.unique(sources, return_inverse=True)
            repeats = len(sources) - len(distinct)  # Short rows are mostly reflections.
            if repeats > 0.4 * len(sources) and repeats * channels > job.block_elements // 100:
                sources, spread = distinct, torch.from_numpy(places)
            gates = torch.from_numpy(2 * sources + 1)
            blocks.append(Block(rows, slice(start, stop), gates, spread, zeros, unused))
    return blocks, _positions(past_end)


def _zero(x: Tensor, frames: Tensor | None) -> Tensor:
    if frames is not None:
        x.view(-1, x.size(-1)).index_fill_(0, frames, 0)
    return x


def _gates(x: Tensor, block: Block) -> Tensor:
    return x.view(-1, x.size(2) // 2).index_select(0, block.sources)


def _forward(job: Job, inputs: tuple[Tensor, ...], saved: list[Tensor] | None = None) -> Tensor:
    x, scale, shift, weight, bias = inputs
    batch, size, channels = x.size(0), x.size(1), x.size(2) // 2
    blocks, past_end = _plan(job, size, channels)
    y = x.new_empty(batch, size, channels)

    def run(block: Block) -> None:  # A function, so that each block frees its memory for the next.
        content = x[block.rows, block.frames, :channels]
        padded, mean, rstd = torch.native_layer_norm(
            _gates(x, block), (channels,), scale, shift, job.eps
        )
        if block.spread is not None:
            padded = padded.index_select(0, block.spread)
        padded = _zero(padded, block.zeros).view(content.size(0), -1, channels)
        convolved = correlate(padded, weight, bias, 0)
        torch.mul(convolved, content, out=y[block.rows, block.frames])
        if saved is not None:
            saved.extend((mean, rstd, padded, convolved))

    for block in blocks:
        run(block)
    return _zero(y, past_end)


def _backward(job: Job, grad: Tensor, tensors: tuple[Tensor, ...]) -> list[Tensor | None]:
    x, scale, shift, weight, bias, *saved = tensors
    _, size, channels = grad.shape
    blocks, past_end = _plan(job, size, channels)
    flipped, wanted = weight.flip(2), (True, scale is not None, shift is not None)

    def through_convolution(block: Block, grad: Tensor, padded: Tensor) -> tuple[Tensor, ...]:
        own = x[block.rows, block.frames, :channels] * grad
        own = _zero(own.contiguous(), block.unused)
        grad_weights = weight_gradients(padded, own, weight, 0)
        own = correlate(own, flipped, None, weight.size(2) - 1).reshape(-1, channels)
        own = _zero(own, block.zeros)
        if block.spread is not None:
            own = x.new_zeros(len(block.sources), channels).index_add_(0, block.spread, own)
        return own, *grad_weights

    def through_norm(
        block: Block, grad: Tensor, mean: Tensor, rstd: Tensor, padded: Tensor
    ) -> tuple[Tensor, ...]:
        grad_normed, *grad_weights = through_convolution(block, grad, padded)
        return *torch.ops.aten.native_layer_norm_backward.default(
            grad_normed, _gates(x, block), (channels,), mean, rstd, scale, shift, wanted
        ), *grad_weights

    grad_x = None
    totals: list[Any] = [None] * 4
    for i, block in enumerate(blocks):
        *norm, convolved = saved[4 * i : 4 * i + 4]
        own_grad = grad[block.rows, block.frames]
        grad_gates, *parts = through_norm(block, own_grad, *norm)
        if grad_x is None:  # Only now, so that it can take the memory that this block has freed.
            grad_x = torch.empty_like(x)
        torch.mul(convolved, own_grad, out=grad_x[block.rows, block.frames, :channels])
        if block.frames.start == 0:
            grad_x[block.rows, :, channels:].zero_()
        grad_x.view(-1, channels).index_add_(0, block.sources, grad_gates)
        del grad_gates
        totals = [p if t is None else t.add_(p) for t, p in zip(totals, parts, strict=True)]
    if grad_x is None:  # Every row is empty.
        return [None if t is None else torch.zeros_like(t) for t in tensors]
    return [_zero(grad_x, past_end), *totals[:3], None if bias is None else totals[3]]


def _unblocked(
    job: Job, x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """The same function in operators that autograd can follow, for higher derivatives."""
    num_frames = torch.tensor(job.counts, device=x.device)
    content, gates = fill_padding(x, num_frames).chunk(2, dim=-1)
    normed = F.layer_norm(gates, gates.shape[-1:], scale, shift, job.eps)
    return depthwise(pad(normed, 1, job.geometry, job.fallback, num_frames), weight, bias) * content


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor) -> Tensor:
        saved: list[Tensor] = []
        y = _forward(job, inputs, saved)
        ctx.job = job
        ctx.save_for_backward(*inputs, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with without_autocast():
            if not torch.is_grad_enabled():
                return None, *_backward(ctx.job, grad, tensors)
            inputs = tensors[: len(needs)]
            wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
            y = _unblocked(ctx.job, *inputs)
            grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=True))
        return None, *(next(grads) if needed else None for needed in needs)

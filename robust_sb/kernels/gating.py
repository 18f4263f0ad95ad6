"""The gating unit's norm, padding, convolution and product, a cache-sized block at a time.

Only the result is allocated at full size, and padding frames are skipped.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.core.lengths import fill_padding
from robust_sb.core.padding import Geometry, pad, source_frames
from robust_sb.kernels.channels_last import correlate, depthwise, weight_gradients

# Of padded input. Smaller blocks spend their time preparing the kernel, and larger ones leave the
# cache. Training keeps every block anyway, and makes three times the calls.
BLOCK_ELEMENTS = 400_000
TRAINING_BLOCK_ELEMENTS = 1_400_000


class Block(NamedTuple):
    """A rectangle of the output, and the padded frames that the kernel slides over for it."""

    rows: slice  # The frames of its rows, with all rows end to end.
    size: int  # Of each row.
    frames: slice
    sources: Tensor  # The input frames to normalise, counted in half-width frames.
    spread: Tensor | None  # Each padded frame's place among them, unless they are one to one.
    zeros: np.ndarray  # The padded frames that are zero instead.
    unused: np.ndarray  # The block's frames that lie past their row's end.

    def of(self, x: Tensor) -> Tensor:
        """Its part of a contiguous tensor, as ``[rows, time, channels]``."""
        return x.flatten(0, 1)[self.rows].view(-1, self.size, x.size(2))[:, self.frames]


class Job(NamedTuple):
    """All that one call needs besides the tensors that it differentiates."""

    groups: tuple[tuple[int, tuple[int, ...]], ...]  # Each one's padded size, and its rows' counts.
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
    groups: Sequence[tuple[int, Sequence[int]]],
) -> Tensor:
    """Multiply the first half of the channels by the normalised and convolved second half.

    ``x`` holds padded batches end to end, and ``groups`` has each one's size and its rows' counts.
    ``weights`` are the norm's weight and bias, then the convolution's. ``geometry`` must keep the
    number of frames. The result is zero past each row's end.
    """
    own = tuple((size, tuple(min(n, size) for n in counts)) for size, counts in groups)
    job = partial(Job, own, geometry, fallback, eps)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Gate.apply(job(TRAINING_BLOCK_ELEMENTS), x.contiguous(), *weights)
    return _forward(job(BLOCK_ELEMENTS), (x.contiguous(), *weights))


@lru_cache(maxsize=8)  # Every layer of an encoder asks for the same plan.
def _plan(job: Job, channels: int) -> tuple[list[Block], np.ndarray]:
    """The blocks, and all the frames that lie past their row's end."""
    blocks, past_ends, first = [], [], 0
    for size, counts in job.groups:
        past_end = np.arange(size) >= np.array(counts)[:, None]
        blocks += _blocks(job, counts, past_end, first, channels)
        past_ends.append(past_end.ravel())
        first += past_end.size
    return blocks, np.flatnonzero(np.concatenate(past_ends))


def _blocks(
    job: Job, counts: tuple[int, ...], past_end: np.ndarray, first: int, channels: int
) -> list[Block]:
    """The blocks of the group that starts at frame ``first``."""
    num_frames, size = torch.tensor(counts, device="cpu"), past_end.shape[1]
    index, keep = (t.numpy() for t in source_frames(num_frames, size, job.geometry, job.fallback))
    index = index + first + np.arange(len(counts))[:, None] * size
    overlap = job.geometry.window - 1
    budget = max(job.block_elements // channels, 4 * overlap)
    step = max(budget // (size + overlap), 1)
    blocks = []
    for row in range(0, len(counts), step):
        rows = slice(row, row + step)
        longest = max(counts[rows])
        span = slice(first + row * size, first + (row + len(counts[rows])) * size)
        pieces = max(round(longest / budget), 1)
        for piece in range(pieces if longest else 0):
            start, stop = piece * longest // pieces, (piece + 1) * longest // pieces
            sources, kept = (a[rows, start : stop + overlap].ravel() for a in (index, keep))
            sources = np.where(kept, sources, sources[kept][0])  # Padding is never read.
            zeros, unused = np.flatnonzero(~kept), np.flatnonzero(past_end[rows, start:stop])
            spread = None
            distinct, places = np.unique(sources, return_inverse=True)
            repeats = len(sources) - len(distinct)  # Short rows are mostly reflections.
            if repeats > 0.4 * len(sources) and repeats * channels > job.block_elements // 100:
                sources, spread = distinct, torch.from_numpy(places)
            gates = torch.from_numpy(2 * sources + 1)
            blocks.append(Block(span, size, slice(start, stop), gates, spread, zeros, unused))
    return blocks


def _zero(x: Tensor, frames: np.ndarray) -> Tensor:
    if len(frames):  # NumPy fills a frame at a time, and torch a value at a time.
        x.view(-1, x.size(-1)).numpy()[frames] = 0
    return x


def _gates(x: Tensor, block: Block) -> Tensor:
    return x.view(-1, x.size(2) // 2).index_select(0, block.sources)


def _forward(job: Job, inputs: tuple[Tensor, ...], saved: list[Tensor] | None = None) -> Tensor:
    x, scale, shift, weight, bias = inputs
    channels = x.size(2) // 2
    blocks, past_end = _plan(job, channels)
    y = x.new_empty(*x.shape[:2], channels)

    def run(block: Block) -> None:  # A function, so that each block frees its memory for the next.
        content = block.of(x)[..., :channels]
        padded, mean, rstd = torch.native_layer_norm(
            _gates(x, block), (channels,), scale, shift, job.eps
        )
        if block.spread is not None:
            padded = padded.index_select(0, block.spread)
        padded = _zero(padded, block.zeros).view(content.size(0), -1, channels)
        convolved = correlate(padded, weight, bias, 0)
        torch.mul(convolved, content, out=block.of(y))
        if saved is not None:
            saved.extend((mean, rstd, padded, convolved))

    for block in blocks:
        run(block)
    return _zero(y, past_end)


def _backward(job: Job, grad: Tensor, tensors: tuple[Tensor, ...]) -> list[Tensor | None]:
    x, scale, shift, weight, bias, *saved = tensors
    grad, channels = grad.contiguous(), grad.size(2)
    blocks, past_end = _plan(job, channels)
    flipped, wanted = weight.flip(2), (True, scale is not None, shift is not None)

    def through_convolution(block: Block, grad: Tensor, padded: Tensor) -> tuple[Tensor, ...]:
        own = block.of(x)[..., :channels] * grad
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
        own_grad = block.of(grad)
        grad_gates, *parts = through_norm(block, own_grad, *norm)
        if grad_x is None:  # Only now, so that it can take the memory that this block has freed.
            grad_x = torch.empty_like(x)
        torch.mul(convolved, own_grad, out=block.of(grad_x)[..., :channels])
        if block.frames.start == 0:
            grad_x.flatten(0, 1)[block.rows, channels:].zero_()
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
    parts, outputs = x.flatten(0, 1).split([size * len(counts) for size, counts in job.groups]), []
    for part, (size, counts) in zip(parts, job.groups, strict=True):
        num_frames = torch.tensor(counts, device=x.device)
        content, gates = fill_padding(part.unflatten(0, (-1, size)), num_frames).chunk(2, dim=-1)
        normed = F.layer_norm(gates, gates.shape[-1:], scale, shift, job.eps)
        padded = pad(normed, 1, job.geometry, job.fallback, num_frames)
        outputs.append((depthwise(padded, weight, bias) * content).flatten(0, 1))
    return torch.cat(outputs).unflatten(0, x.shape[:2])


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
        with torch.autocast("cpu", enabled=False):  # As in the forward pass.
            if not torch.is_grad_enabled():
                return None, *_backward(ctx.job, grad, tensors)
            inputs = tensors[: len(needs)]
            wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
            y = _unblocked(ctx.job, *inputs)
            grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=True))
        return None, *(next(grads) if needed else None for needed in needs)

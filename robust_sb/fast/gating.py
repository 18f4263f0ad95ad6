"""The gating unit's norm, padding, convolution and product, a cache-sized block at a time.

Only the result is allocated at full size, and padding frames are skipped. The GELU before the unit
and the dropout after it can run in the same blocks.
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
from robust_sb.fast.channels_last import correlate, depthwise, weight_gradients
from robust_sb.fast.dropout import factors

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


class Fused(NamedTuple):
    """A GELU's ``approximate`` if one comes first, and the share that is dropped at the end."""

    gelu: str | None = None
    dropout: float = 0.0
    seed: int = 0

    def activated(self, x: Tensor) -> Tensor:
        return x if self.gelu is None else F.gelu(x, approximate=self.gelu)

    def before_activation(self, grad: Tensor, x: Tensor) -> Tensor:
        backward = torch.ops.aten.gelu_backward.default
        return grad if self.gelu is None else backward(grad, x, approximate=self.gelu)

    def kept(self, number: int, x: Tensor) -> Tensor:
        """Dropout's factors for the block with this ``number``. They are the same each time."""
        return factors(x, self.dropout, torch.Generator().manual_seed(self.seed + number))


def gate(
    x: Tensor,
    weights: tuple[Tensor, ...],
    eps: float,
    geometry: Geometry,
    fallback: str,
    groups: Sequence[tuple[int, Sequence[int]]],
    gelu: str | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Multiply the first half of the channels by the normalised and convolved second half.

    ``x`` holds padded batches end to end, and ``groups`` has each one's size and its rows' counts.
    ``weights`` are the norm's weight and bias, then the convolution's. ``geometry`` must keep the
    number of frames. The result is zero past each row's end.
    """
    own = tuple((size, tuple(min(n, size) for n in counts)) for size, counts in groups)
    job = partial(Job, own, geometry, fallback, eps)
    fused = Fused(gelu, dropout, int(torch.randint(1 << 31, ())) if dropout else 0)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Gate.apply(job(TRAINING_BLOCK_ELEMENTS), fused, x.contiguous(), *weights)
    # A reentrant checkpoint runs with no gradient first, and must drop the same values then.
    elements = TRAINING_BLOCK_ELEMENTS if dropout else BLOCK_ELEMENTS
    return _forward(job(elements), fused, (x.contiguous(), *weights))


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


def _forward(
    job: Job, fused: Fused, inputs: tuple[Tensor, ...], saved: list[Tensor] | None = None
) -> Tensor:
    x, scale, shift, weight, bias = inputs
    channels = x.size(2) // 2
    blocks, past_end = _plan(job, channels)
    y = x.new_empty(*x.shape[:2], channels)

    def run(number: int, block: Block) -> None:  # So that each block frees its memory for the next.
        content = fused.activated(block.of(x)[..., :channels])
        gates = fused.activated(_gates(x, block))
        padded, mean, rstd = torch.native_layer_norm(gates, (channels,), scale, shift, job.eps)
        if block.spread is not None:
            padded = padded.index_select(0, block.spread)
        padded = _zero(padded, block.zeros).view(content.size(0), -1, channels)
        convolved = correlate(padded, weight, bias, 0)
        if fused.dropout:
            convolved *= (kept := fused.kept(number, convolved))
        torch.mul(convolved, content, out=block.of(y))
        if saved is not None:
            content = kept.mul_(content) if fused.dropout else content
            saved.extend((content, gates if fused.gelu else None, mean, rstd, padded, convolved))  # type: ignore[arg-type]

    for number, block in enumerate(blocks):
        run(number, block)
    return _zero(y, past_end)


def _backward(
    job: Job, fused: Fused, grad: Tensor, tensors: tuple[Tensor, ...]
) -> list[Tensor | None]:
    x, scale, shift, weight, bias, *saved = tensors
    grad, channels = grad.contiguous(), grad.size(2)
    blocks, past_end = _plan(job, channels)
    flipped, wanted = weight.flip(2), (True, scale is not None, shift is not None)

    def through_convolution(block: Block, own: Tensor, padded: Tensor) -> tuple[Tensor, ...]:
        own = _zero(own.contiguous(), block.unused)
        grad_weights = weight_gradients(padded, own, weight, 0)
        own = correlate(own, flipped, None, weight.size(2) - 1).reshape(-1, channels)
        own = _zero(own, block.zeros)
        if block.spread is not None:
            own = x.new_zeros(len(block.sources), channels).index_add_(0, block.spread, own)
        return own, *grad_weights

    def through_norm(
        block: Block, grad: Tensor, gates: Tensor | None, mean: Tensor, rstd: Tensor, padded: Tensor
    ) -> tuple[Tensor, ...]:
        grad, *grad_weights = through_convolution(block, grad, padded)
        raw = _gates(x, block)
        grad, *grad_norm = torch.ops.aten.native_layer_norm_backward.default(
            grad, raw if gates is None else gates, (channels,), mean, rstd, scale, shift, wanted
        )
        return fused.before_activation(grad, raw), *grad_norm, *grad_weights

    grad_x = None
    totals: list[Any] = [None] * 4
    for i, block in enumerate(blocks):
        content, *norm, convolved = saved[6 * i : 6 * i + 6]
        own_grad = block.of(grad)
        grad_gates, *parts = through_norm(block, content * own_grad, *norm)
        if grad_x is None:  # Only now, so that it can take the memory that this block has freed.
            grad_x = torch.empty_like(x)
        raw, grad_content = (block.of(each)[..., :channels] for each in (x, grad_x))
        torch.mul(convolved, own_grad, out=grad_content)
        if fused.gelu:
            backward = torch.ops.aten.gelu_backward.grad_input
            backward(grad_content, raw, approximate=fused.gelu, grad_input=grad_content)
        if block.frames.start == 0:
            grad_x.flatten(0, 1)[block.rows, channels:].zero_()
        grad_x.view(-1, channels).index_add_(0, block.sources, grad_gates)
        del grad_gates
        totals = [p if t is None else t.add_(p) for t, p in zip(totals, parts, strict=True)]
    if grad_x is None:  # Every row is empty.
        return [None if t is None else torch.zeros_like(t) for t in tensors]
    return [_zero(grad_x, past_end), *totals[:3], None if bias is None else totals[3]]


def _unblocked(
    job: Job, fused: Fused, x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """The same function in operators that autograd can follow, for higher derivatives."""
    parts, outputs = x.flatten(0, 1).split([size * len(counts) for size, counts in job.groups]), []
    for part, (size, counts) in zip(parts, job.groups, strict=True):
        num_frames = torch.tensor(counts, device=x.device)
        part = fill_padding(part.unflatten(0, (-1, size)), num_frames)
        content, gates = fused.activated(part).chunk(2, dim=-1)
        normed = F.layer_norm(gates, gates.shape[-1:], scale, shift, job.eps)
        padded = pad(normed, 1, job.geometry, job.fallback, num_frames)
        outputs.append((depthwise(padded, weight, bias) * content).flatten(0, 1))
    y = torch.cat(outputs).unflatten(0, x.shape[:2])
    kept = torch.ones_like(y)
    for number, block in enumerate(_plan(job, y.size(2))[0] if fused.dropout else ()):
        block.of(kept).copy_(fused.kept(number, block.of(kept)))
    return y * kept


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, fused: Fused, *inputs: Tensor) -> Tensor:
        saved: list[Tensor] = []
        y = _forward(job, fused, inputs, saved)
        ctx.job, ctx.fused = job, fused
        ctx.save_for_backward(*inputs, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        with torch.autocast("cpu", enabled=False):  # As in the forward pass.
            if not torch.is_grad_enabled():
                return None, None, *_backward(ctx.job, ctx.fused, grad, tensors)
            inputs = tensors[: len(needs)]
            wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
            y = _unblocked(ctx.job, ctx.fused, *inputs)
            grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=True))
        return None, None, *(next(grads) if needed else None for needed in needs)

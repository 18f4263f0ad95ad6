"""Operators that slide a window over the last dimensions, and those that pad or stretch them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import Operation, only_time, require, rule
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import layout_of, mark

# Gives a row's new count from its old one, along the window's dimension with this number.
Recount = Callable[[int, int], int]


def _entry(value: Any, number: int) -> int:
    return value if isinstance(value, int) else value[number % len(value)]


def _slid(op: Operation, x: Tensor, rank: int, recount: Recount) -> tuple[list[Axis], Layout]:
    """The ragged axes among the last ``rank`` dimensions, and the layout after the window."""
    require(op.ragged[0] is x and len(op.ragged) == 1)
    layout, first = op.layout, x.dim() - rank
    times = [only_time(layout, x, axis.dim) for axis in layout.on(range(first, x.dim()))]
    for axis in times:
        op.note_sensitive()
        counts = [recount(count, axis.dim - first) if count else 0 for count in axis.counts]
        if any(new < 1 and old for new, old in zip(counts, axis.counts, strict=True)):
            layout.scope.is_short = True
        counts = [max(new, old > 0) for new, old in zip(counts, axis.counts, strict=True)]
        layout = layout.swapped(axis, axis.recounted(recount(axis.size, axis.dim - first), counts))
    return times, layout


@rule("conv1d conv2d conv3d")
def _convolve(
    op: Operation,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    def recount(count: int, i: int) -> int:
        if padding == "same":
            return count
        margin = 0 if padding == "valid" else 2 * _entry(padding, i)
        window = _entry(dilation, i) * (weight.size(2 + i) - 1) + 1
        return (count + margin - window) // _entry(stride, i) + 1

    rank = weight.dim() - 2
    require(not op.layout.on([input.dim() - rank - 1]))
    is_pointwise = weight.shape[2:].numel() == 1 and padding in (0, (0,) * rank, "same", "valid")
    if is_pointwise and stride in (1, (1,) * rank) and len(op.ragged) == 1 and layout_of(input):
        return op.run_sharing(op.layout)
    times, layout = _slid(op, input, rank, recount)
    return op.run_sharing(layout, must_fill=bool(times) and not is_pointwise)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve_transposed(
    op: Operation,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    def recount(count: int, i: int) -> int:
        window = _entry(dilation, i) * (weight.size(2 + i) - 1) + 1
        margin = _entry(output_padding, i) - 2 * _entry(padding, i)
        return (count - 1) * _entry(stride, i) + window + margin

    rank = weight.dim() - 2
    require(not op.layout.on([input.dim() - rank - 1]))
    return op.run_sharing(_slid(op, input, rank, recount)[1], must_fill=True)


def _windows(kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Recount:
    def recount(count: int, i: int) -> int:
        step, margin = _entry(stride or kernel, i), _entry(padding, i)
        last_start = count + 2 * margin - _entry(dilation, i) * (_entry(kernel, i) - 1) - 1
        if ceil_mode:  # A last, partial window counts if it starts before the right margin.
            last_start = min(last_start + step, count + margin) - 1
        return last_start // step + 1

    return recount


@rule("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    op: Operation,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    recount = _windows(kernel_size, stride, padding, dilation, ceil_mode)
    times, layout = _slid(op, input, int(op.name[-2]), recount)
    y = op.run(lambda x: op.layout.fill(x, -math.inf, times))
    return op.result(layout.fill(y), layout)


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    op: Operation,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    recount = _windows(kernel_size, stride, padding, 1, ceil_mode)
    times, layout = _slid(op, input, int(op.name[-2]), recount)
    y = op.run_filled()
    has_margin = padding not in (0, (0,), (0, 0), (0, 0, 0))
    is_cut_short = ceil_mode or (has_margin and not count_include_pad)
    if op.is_padded and times and is_cut_short and not divisor_override:
        require(not (has_margin and count_include_pad))
        # Alone, a window that passes the row's end is averaged over its own part.
        own = (~op.layout.padding(input, times)).to(input.dtype).expand(input.shape)
        y = y / op.run(lambda _: own).clamp(min=torch.finfo(y.dtype).tiny)
    return op.result(y, layout, is_shared=True)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d")
def _adaptive_pool(
    op: Operation, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    rank = int(op.name[-2])
    times, layout = _slid(op, input, rank, lambda count, _: count)
    y = mark(input, op.layout)
    for axis in times:
        if (size := _entry(output_size, axis.dim - input.dim() + rank)) is not None:
            require(size == 1)
            pool = torch.mean if "avg" in op.name else torch.amax
            y = type(y).run_operator(pool, (y, axis.dim, True), {})  # type: ignore[attr-defined]
            layout = layout.with_times(t for t in layout.times if t.dim != axis.dim)
    pooled = op.run(lambda _: y)
    return y if times and pooled.shape == y.shape else op.result(pooled, layout)


@rule("unfold")
def _unfold(op: Operation, input: Tensor, dimension: int, size: int, step: int) -> Any:
    require(op.function is Tensor.unfold)
    dim, layout = dimension % input.dim(), op.layout
    if not layout.on([dim]):
        return op.result(op.run(), layout)
    axis = only_time(layout, input, dim)
    op.note_sensitive()
    layout.scope.is_short |= any(0 < count < size for count in axis.counts)
    counts = [max((count - size) // step + 1, count > 0) for count in axis.counts]
    y = op.run_filled()
    return op.result(y, layout.swapped(axis, axis.recounted(y.size(dim), counts)), is_shared=True)


@rule("interpolate")
def _interpolate(
    op: Operation, input: Tensor, size: Any = None, scale_factor: Any = None, **how: Any
) -> Any:
    def recount(count: int, i: int) -> int:
        scale = scale_factor if isinstance(scale_factor, int | float) else scale_factor[i]
        require(scale == 1 or (how["mode"] == "nearest" and scale % 1 == 0))
        return count * int(scale)

    return op.result(op.run(), _slid(op, input, input.dim() - 2, recount)[1], is_shared=True)


@rule("pad", takes_sizes=True)
def _pad(
    op: Operation, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    layout, x, amounts = op.layout, input, list(pad)
    for i in range(0, len(amounts), 2):
        dim, (left, right) = input.dim() - 1 - i // 2, amounts[i : i + 2]
        has_size = isinstance(left, PaddedSize) or isinstance(right, PaddedSize)
        if (has_size or left or right) and (has_size or layout.on([dim])):
            if not layout.on([dim]):
                full = Axis.ragged(dim, x.size(dim), [x.size(dim)] * len(layout.rows))
                layout = layout.with_times([*layout.times, full])
            x, layout = padded_by_row(op, x, layout, dim, (left, right), mode, value or 0)
            amounts[i : i + 2] = 0, 0
    if any(amounts) or x is input:
        x = F.pad(x, amounts, mode, value)
    return op.result(x, layout, is_shared=mode != "constant")


def padded_by_row(
    op: Operation, x: Tensor, layout: Layout, dim: int, ends: Any, mode: str, value: float = 0
) -> tuple[Tensor, Layout]:
    """``F.pad`` along a ragged dimension, with each row padded at its own end."""
    axis = only_time(layout, x, dim)
    lefts, rights = map(op.for_rows, ends)
    left, right = map(int, ends)
    op.note_sensitive() if set(lefts) == {left} else op.may_move_frames()
    counts = [max(sum(row), 0) for row in zip(axis.counts, lefts, rights, strict=True)]
    size = axis.size + left + right
    require(max(counts) <= size)
    after = layout.swapped(axis, axis.recounted(size, counts))
    if mode == "constant" and set(lefts) == {left}:
        amounts = [*[0, 0] * (x.dim() - dim - 1), left, right]
        return F.pad(layout.fill(x, value, [axis]), amounts, value=value), after

    last = torch.tensor(axis.counts, device="cpu").unsqueeze(1) - 1
    index = torch.arange(size, device="cpu") - torch.tensor(lefts, device="cpu").unsqueeze(1)
    if mode == "constant":
        x = F.pad(x, [*[0, 0] * (x.dim() - dim - 1), 0, 1], value=value)
        return layout.take(
            x, axis, index.masked_fill((index < 0) | (index > last), axis.size)
        ), after
    reach = {"reflect": 1, "circular": 0}.get(mode)
    if reach is not None:
        rows = zip(axis.counts, lefts, rights, strict=True)
        layout.scope.is_short |= any(0 < n < max(amounts) + reach for n, *amounts in rows)
    if mode == "reflect":
        index = last - (last - index.abs()).abs()
    elif mode == "circular":
        index = index % (last + 1).clamp(min=1)
    return layout.take(x, axis, index.minimum(last).clamp(min=0)), after


@rule("stft")
def _stft(
    op: Operation,
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    **how: Any,
) -> Any:
    require(layout_of(input) and len(op.ragged) == 1)
    layout, dim, hop = op.layout, input.dim() - 1, hop_length or n_fft // 4
    if not any(axis.is_padded for axis in layout.on([dim]) if axis.frames):
        y = op.run()
    else:
        margin = n_fft // 2 if center else 0
        x, padded = padded_by_row(op, input, layout, dim, (margin, margin), pad_mode)
        y = torch.stft(padded.fill(x), n_fft, hop, center=False, **how)
    if layout.on([dim]):
        axis = only_time(layout, input, dim)
        spare = n_fft // 2 * 2 * center - n_fft
        layout.scope.is_short |= any(0 < count < -spare for count in axis.counts)
        counts = [max((count + spare) // hop + 1, 1) * (count > 0) for count in axis.counts]
        layout = layout.swapped(axis, axis.recounted(y.size(dim + 1), counts)._replace(dim=dim + 1))
    return op.result(y, layout, is_shared=True)

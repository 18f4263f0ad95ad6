"""Operators that slide a window over the last dimensions, and those that pad or stretch them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.core.lengths import upload
from robust_sb.core.padding import extend
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import Operation, only_time, require, rule
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import mark

# Gives a row's new count from its old one, along the window's dimension with this number.
Recount = Callable[[int, int], int]


def _entry(value: Any, number: int) -> int:
    return value if isinstance(value, int) else value[number % len(value)]


def _is_only_ragged(op: Operation, x: Tensor) -> bool:
    return len(op.ragged) == 1 and op.ragged[0] is x


def _slid(op: Operation, x: Tensor, rank: int, recount: Recount) -> tuple[list[Axis], Layout]:
    """The ragged axes among the last ``rank`` dimensions, and the layout after the window."""
    require(_is_only_ragged(op, x))
    layout, first = op.layout, x.dim() - rank
    times = [only_time(layout, x, axis.dim) for axis in layout.on(range(first, x.dim()))]
    for axis in times:
        op.note_may_read_padding()
        counts = [recount(count, axis.dim - first) if count else 0 for count in axis.counts]
        layout.note_short(new < 1 <= old for new, old in zip(counts, axis.counts, strict=True))
        counts = [max(new, old > 0) for new, old in zip(counts, axis.counts, strict=True)]
        layout = layout.swapped(axis, axis.recounted(recount(axis.size, axis.dim - first), counts))
    return times, layout


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve(op: Operation, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Any:
    is_transposed, rank = "transpose" in op.name, weight.dim() - 2
    names = "input weight bias stride padding " + "output_padding groups " * is_transposed
    given = op.named(names + "dilation", stride=1, padding=0, output_padding=0, dilation=1)

    def recount(count: int, i: int) -> int:
        if given.padding == "same":
            return count
        margin = 0 if given.padding == "valid" else 2 * _entry(given.padding, i)
        window = _entry(given.dilation, i) * (weight.size(2 + i) - 1) + 1
        if is_transposed:
            margin -= _entry(given.output_padding, i)
            return (count - 1) * _entry(given.stride, i) + window - margin
        return (count + margin - window) // _entry(given.stride, i) + 1

    require(not op.layout.on([input.dim() - rank - 1]))
    is_pointwise = weight.shape[2:].numel() == 1 and not is_transposed
    is_pointwise &= given.padding in (0, (0,) * rank, "same", "valid")
    if is_pointwise and given.stride in (1, (1,) * rank) and _is_only_ragged(op, input):
        return op.run_sharing(op.layout)
    times, layout = _slid(op, input, rank, recount)
    return op.run_sharing(layout, must_fill=bool(times) and not is_pointwise)


@rule("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def _pool(op: Operation, input: Tensor, kernel_size: Any, *_: Any, **__: Any) -> Any:
    last = "dilation " * ("max" in op.name) + "ceil_mode count_include_pad divisor_override"
    defaults = {"dilation": 1, "ceil_mode": False, "count_include_pad": True}
    given = op.named(f"input kernel_size stride padding {last}", stride=None, padding=0, **defaults)

    def recount(count: int, i: int) -> int:
        step, margin = _entry(given.stride or kernel_size, i), _entry(given.padding, i)
        window = _entry(given.dilation, i) * (_entry(kernel_size, i) - 1) + 1
        last_start = count + 2 * margin - window
        if given.ceil_mode:  # A last, partial window counts if it starts before the right margin.
            last_start = min(last_start + step, count + margin) - 1
        return last_start // step + 1

    times, layout = _slid(op, input, int(op.name[-2]), recount)
    if "max" in op.name:
        y = op.run(lambda x: op.layout.fill(x, -math.inf, times))
        return op.result(layout.fill(y), layout)
    y, has_margin = op.run_filled(), given.padding not in (0, (0,), (0, 0), (0, 0, 0))
    is_cut_short = given.ceil_mode or (has_margin and not given.count_include_pad)
    if op.is_padded and times and is_cut_short and not getattr(given, "divisor_override", None):
        require(not (has_margin and given.count_include_pad))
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
def _unfold(op: Operation, *args: Any, **kwargs: Any) -> Any:
    return (_blocks if op.function is F.unfold else _windows)(op, *args, **kwargs)


def _blocks(op: Operation, input: Tensor, kernel_size: Any, **how: Any) -> Any:
    """A row's blocks come first if its ragged axis is the outer one, or the only one with many."""

    def recount(count: int, i: int) -> int:
        window = _entry(how["dilation"], i) * (_entry(kernel_size, i) - 1) + 1
        return (count + 2 * _entry(how["padding"], i) - window) // _entry(how["stride"], i) + 1

    (times, layout), last = _slid(op, input, 2, recount), input.dim() - 1
    require(len(times) < 2 and not layout.on([last - 2]))
    y = op.run_filled()
    for axis in layout.on([last - 1, last]):
        across = y.size(-1) // axis.size
        require(axis.dim < last or across == 1)
        after = Axis.ragged(last - 1, y.size(-1), [count * across for count in axis.counts])
        layout = layout.swapped(axis, after)
    return op.result(y, layout, is_shared=True)


def _windows(op: Operation, input: Tensor, dimension: int, size: int, step: int) -> Any:
    dim, layout = dimension % input.dim(), op.layout
    if not layout.on([dim]):
        return op.result(op.run(), layout)
    axis = only_time(layout, input, dim)
    op.note_may_read_padding()
    layout.note_short(0 < count < size for count in axis.counts)
    counts = [max((count - size) // step + 1, count > 0) for count in axis.counts]
    y = op.run_filled()
    return op.result(y, layout.swapped(axis, axis.recounted(y.size(dim), counts)), is_shared=True)


@rule("fold", takes_sizes=True)
def _fold(op: Operation, input: Tensor, output_size: Any, kernel_size: Any, **how: Any) -> Any:
    """Overlap-add of ``[batch, values, blocks]``, where the blocks lie along one axis."""
    layout, last = op.layout_of(input), input.dim() - 1
    axis, sized = only_time(layout, input, last), [isinstance(n, PaddedSize) for n in output_size]
    require(sized.count(True) == 1 and not layout.on([last - 1]))
    along = sized.index(True)
    across = output_size[1 - along] + 2 * _entry(how["padding"], 1 - along)
    require(along == 0 or across == _entry(kernel_size, 0))
    op.note_may_read_padding()
    size = output_size[along]
    after = Axis.ragged(last + along, size.number, op.for_rows(size))
    return op.result(op.run_filled(), layout.swapped(axis, after), is_shared=True)


@rule("interpolate", takes_sizes=True)
def _interpolate(
    op: Operation, input: Tensor, size: Any = None, scale_factor: Any = None, **how: Any
) -> Any:
    if how["mode"] == "linear" and op.layout_of(input).on([2]):
        return _linearly(op, input, size, scale_factor, how)
    require(not any(each.is_padded for each in op.sizes))

    def recount(count: int, i: int) -> int:
        scale = scale_factor if isinstance(scale_factor, int | float) else scale_factor[i]
        require(scale == 1 or (how["mode"] == "nearest" and scale % 1 == 0))
        return count * int(scale)

    return op.result(op.run(), _slid(op, input, input.dim() - 2, recount)[1], is_shared=True)


def _linearly(op: Operation, x: Tensor, size: Any, scale: Any, how: Any) -> Tensor:
    """Linear interpolation over time, between two of each row's own frames."""
    layout, axis = op.layout, only_time(op.layout, x, 2)
    require(x.dim() == 3 and not how["recompute_scale_factor"] and min(axis.counts) > 0)
    op.note_may_read_padding()
    if size is None:
        scale = scale if isinstance(scale, int | float) else scale[0]
        size, counts = int(axis.size * scale), [int(count * scale) for count in axis.counts]
    else:
        size, counts = int(_entry(size, 0)), list(op.for_rows(_entry(size, 0)))
    require(0 < min(counts) <= max(counts) <= size)
    old, new = (torch.tensor(n, device="cpu").double()[:, None] for n in (axis.counts, counts))
    places = torch.arange(size, device="cpu").double().expand(len(old), -1)
    if how["align_corners"]:
        places = places * (old - 1) / (new - 1).clamp(min=1)
    else:
        places = ((places + 0.5) * (1 / scale if scale else old / new) - 0.5).clamp(min=0)
    start, end = (layout.take(x, axis, (places + i).minimum(old - 1).long()) for i in (0, 1))
    weights = upload(layout.by_row(places.frac().to(x.dtype), x[..., 0]), x.device)
    after = Axis.ragged(2, size, counts) if min(counts) < size else None
    return op.result(torch.lerp(start, end, weights), layout.swapped(axis, after), is_shared=True)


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
    op.note_may_read_padding() if set(lefts) == {left} else op.may_move_frames()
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
        layout.note_short(0 < n < max(amounts) + reach for n, *amounts in rows)
    if mode == "reflect":
        index = last - (last - index.abs()).abs()
    elif mode == "circular":
        index = index % (last + 1).clamp(min=1)
    return layout.take(x, axis, index.minimum(last).clamp(min=0)), after


@rule("stft")
def _stft(op: Operation, input: Tensor, n_fft: int, hop_length: Any = None, **how: Any) -> Any:
    center, pad_mode = how.pop("center", True), how.pop("pad_mode", "reflect")
    require(_is_only_ragged(op, input))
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
        layout.note_short(0 < count < -spare for count in axis.counts)
        counts = [max((count + spare) // hop + 1, 1) * (count > 0) for count in axis.counts]
        layout = layout.swapped(axis, axis.recounted(y.size(dim + 1), counts)._replace(dim=dim + 1))
    return op.result(y, layout, is_shared=True)


@rule("istft", takes_sizes=True)
def _istft(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    """torch divides by the overlap of the whole batch's windows. Divide by each row's instead."""
    names = "input n_fft hop_length win_length window center normalized onesided length"
    given = op.named(names, hop_length=None, win_length=None, window=None, center=True, length=None)
    require(_is_only_ragged(op, input) and input.dim() == 3 and not op.layout.on([1]))
    layout, n_fft, hop = op.layout, given.n_fft, given.hop_length or given.n_fft // 4
    axis, y = only_time(layout, input, 2), op.run_filled()
    op.note_may_read_padding()
    window = y.real.new_ones(given.win_length or n_fft) if given.window is None else given.window
    margin, start = n_fft - len(window), n_fft // 2 * given.center
    squares = F.pad(window.square(), (margin // 2, margin - margin // 2)).view(1, -1, 1)

    def overlap(frames: Tensor) -> Tensor:
        sums = F.fold(squares * frames, (1, n_fft + hop * (axis.size - 1)), (1, n_fft), 1, 0, hop)
        return extend(sums[:, 0, 0, start : start + y.size(1)], 1, y.size(1))

    is_own = ~layout.padding(input)
    own, whole = overlap(is_own), overlap(torch.ones_like(is_own[:1]))
    y = y * (whole / own.where(own > 0, 1)).to(y.dtype)
    natural = [max(n_fft + hop * (count - 1) - 2 * start, 0) for count in axis.counts]
    counts = natural if given.length is None else op.for_rows(given.length)
    return op.result(y, layout.swapped(axis, Axis.ragged(1, y.size(1), counts)), is_shared=True)

"""Operators that move, fold, split or repeat dimensions, and those that join tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import LostError, Operation, only_time, require, rule
from robust_sb.ragged.rules.pointwise import aligned
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import layout_of


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT H mH adjoint")
def _permute(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    # On a tensor whose sizes all differ, the result's shape shows where each dimension went.
    probe = torch.empty((), device="meta").expand(tuple(range(2, input.dim() + 2)))
    order = op.run(lambda _: probe).shape
    return op.result(op.run(), op.layout.moved(lambda dim: order.index(dim + 2)))


@rule("view reshape flatten unflatten ravel squeeze unsqueeze view_as reshape_as", True)
@rule("atleast_1d atleast_2d atleast_3d")
def _reshape(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    before, layout = input.shape, op.layout_of(input)
    asked = _shape_in((*args, *kwargs.values())) if op.name in ("view", "reshape") else []
    try:
        y = op.run()
    except RuntimeError:  # Filling the padding can leave other strides than stock's.
        require(op.name in ("view", "view_as"))
        y = input.reshape(asked or args[0].shape)
    if op.name.endswith("_as") and not layout.times:
        return op.result(y, op.layout_of(args[0]))
    if y.dtype != input.dtype or y.numel() == 0:
        return op.result(y, layout if y.shape == before else Layout(layout.scope))
    if op.name == "unflatten":
        dim, sizes = (*args, *kwargs.values())
        asked = [*[None] * (dim % len(before)), *sizes, *[None] * len(before)]
    return op.result(y, _refolded(op, layout, before, y.shape, asked))


def _shape_in(args: Sequence[Any]) -> list[Any]:
    return list(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)


def _refolded(
    op: Operation, layout: Layout, before: Sequence[int], after: Sequence[int], asked: list[Any]
) -> Layout:
    """Find each axis again by its stride in the flattened tensor."""
    strides = [math.prod(after[dim + 1 :]) for dim in range(len(after))]
    free = [d for d, size in enumerate(asked) if isinstance(size, PaddedSize) or size == -1]

    def find(axis: Axis) -> Axis | None:
        stride = axis.step * math.prod(before[axis.dim + 1 :])
        end = stride * axis.size
        dim = next(d for d in range(len(after)) if strides[d] < end)
        if end % strides[dim] == strides[dim] * after[dim] % end == 0:
            if stride % strides[dim] == 0:
                return Axis(dim, axis.size, stride // strides[dim], axis.frames)
            # Groups of frames have become one frame each, as in `view(batch, -1, 2 * width)`.
            is_whole = axis.frames and not any(n * stride % strides[dim] for n in axis.counts)
            if is_whole and (dim in free or (asked and not free)):  # A cache may give plain sizes.
                op.note_may_read_padding()
                counts = [count * stride // strides[dim] for count in axis.counts]
                return Axis.ragged(dim, end // strides[dim], counts)
        return None

    axes = [find(axis) for axis in layout.axes if axis.size > 1]
    found = [axis for axis in axes if axis]
    if len(found) < len(axes):
        if layout.is_padded:
            raise LostError("splits the batch or a ragged axis")
        return Layout(layout.scope)
    if layout.is_padded and set(free) - {axis.dim for axis in found}:
        fixed = {axis.dim for axis in found if axis.frames and asked[axis.dim]} - set(free)
        for dim in fixed - {axis.dim for axis in found if not axis.frames}:
            op.doubt(f"gives a ragged axis the fixed size {after[dim]}")
    times = [_unfolded(axis, found) for axis in found if axis.frames]
    return Layout(layout.scope, layout.rows, found[0] if layout.batch else None, tuple(times))


def _unfolded(axis: Axis, axes: list[Axis]) -> Axis:
    """Treat frames of ``step`` entries each as ``step`` times as many frames."""
    if axis.step == 1 or any(other.dim == axis.dim and other.step < axis.step for other in axes):
        return axis
    return Axis.ragged(axis.dim, axis.size * axis.step, [n * axis.step for n in axis.counts])


@rule("as_strided", takes_sizes=True)
def _by_strides(op: Operation, *_: Any, **__: Any) -> Any:
    raise LostError("reads by the strides of the padded batch")


@rule("view_as_real view_as_complex")
def _pair_up(op: Operation, input: Tensor) -> Any:
    require(input.is_complex() or not op.layout.on([input.dim() - 1]))
    return op.result(op.run(), op.layout)


@rule("expand broadcast_to expand_as", takes_sizes=True)
def _expand(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    y = op.run()
    layout = aligned(op.layout_of(input), input, y.shape)
    if op.name == "expand_as":
        return op.result(y, op.merged([layout, op.layout_of(args[0])]))
    sizes = _shape_in((*args, *kwargs.values()))
    return op.result(y, _with_new_times(op, layout, sizes, y))


def _with_new_times(op: Operation, layout: Layout, sizes: Sequence[Any], y: Tensor) -> Layout:
    """A dimension that has been brought to a ``PaddedSize`` is ragged from then on."""
    new = [
        Axis.ragged(dim, int(size), op.for_rows(size))
        for dim, size in enumerate(sizes)
        if isinstance(size, PaddedSize) and not layout.on([dim])
    ]
    return layout.with_times([*layout.times, *new]) if new else layout


@rule("new_zeros new_ones new_empty new_full", takes_sizes=True)
def _new(op: Operation, like: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A new tensor is ragged if its shape has a ``PaddedSize`` and the batch axis of ``like``."""
    y, layout = op.run(), op.layout_of(like).with_times(())
    sizes, batch = _shape_in(args[:1] if op.name == "new_full" else args), layout.batch
    is_batch = batch and batch.dim < len(sizes) and not isinstance(sizes[batch.dim], PaddedSize)
    if not (op.sizes and batch and is_batch and y.size(batch.dim) == like.size(batch.dim)):
        return y
    return op.result(y, _with_new_times(op, layout, sizes, y))


@rule("repeat tile", takes_sizes=True)
def _repeat(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    repeats = _shape_in((*args, *kwargs.values()))
    repeats = [1] * (input.dim() - len(repeats)) + repeats
    extra = len(repeats) - input.dim()
    layout, y = op.layout.shifted(extra), op.run()
    for dim, count in enumerate(repeats):
        if isinstance(count, PaddedSize):
            require(y.size(dim) == int(count))
        elif count != 1 and any(axis.frames for axis in layout.on([dim])):
            op.may_move_frames()
            require(not op.is_padded)
            return op.result(y, Layout(layout.scope))
    batch = layout.batch
    if batch and batch.size * repeats[batch.dim] == y.size(batch.dim) > batch.size:
        layout = layout.taking([*range(batch.size)] * repeats[batch.dim], batch.dim)
    return op.result(y, _with_new_times(op, layout, repeats, y))


@rule("repeat_interleave")
def _repeat_each(op: Operation, input: Tensor, repeats: Any, dim: Any = None, **_: Any) -> Any:
    require(isinstance(repeats, int) and dim is not None and layout_of(input))
    layout, dim = op.layout, dim % input.dim()
    if layout.batch and layout.on([dim]) == [layout.batch]:
        require(layout.batch.fills_its_dim(input))
        layout = layout.taking([i for i in range(len(layout.rows)) for _ in range(repeats)], dim)
    elif layout.on([dim]):
        axis = only_time(layout, input, dim)
        counts = [count * repeats for count in axis.counts]
        layout = layout.swapped(axis, axis.recounted(axis.size * repeats, counts))
    return op.result(op.run(), layout)


@rule("cat concat concatenate stack")
def _join(op: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    y = op.run()
    dim %= y.dim()
    parts = [(x, op.layout_of(x)) for x in tensors if x.shape != (0,)]
    if op.name == "stack":
        parts = [(x.unsqueeze(dim), own.moved(lambda d: d + (d >= dim))) for x, own in parts]
    layouts = [layout for _, layout in parts]
    if any(axis.frames for layout in layouts for axis in layout.on([dim])):
        return _along_time(op, y, parts, dim)
    is_of_single_rows = not any(each.batch for each in layouts) and (
        len({(each.rows, *(tuple(t.counts) for t in each.times)) for each in layouts if each.times})
        > 1
    )
    if is_of_single_rows or any(layout.on([dim]) for layout in layouts):
        return op.result(y, _with_more_rows(op, parts, dim))
    is_shared = any(x.requires_grad and not own.times for x, own in parts)
    return op.result(y, op.merged(layouts), is_shared)


def _with_more_rows(op: Operation, parts: list[tuple[Tensor, Layout]], dim: int) -> Layout:
    """The layout of tensors joined along the batch axis, such as a batch and its augmented copy."""
    first = next((own for _, own in parts if own.times), op.layout)
    rows: list[int] = []
    counts: list[list[int]] = [[] for _ in first.times]
    for x, own in parts:
        is_alike = [t[:3] for t in own.times] == [t[:3] for t in first.times]
        has_rows = own.batch == (dim, x.size(dim), 1, None) or (not own.batch and own.times)
        if not (is_alike and has_rows):
            if op.is_padded:
                raise LostError("adds rows that have no lengths")
            return Layout(first.scope)
        copies = 1 if own.batch else x.size(dim)
        rows += own.rows * copies
        for found, axis in zip(counts, own.times, strict=True):
            found += axis.counts * copies
    times = (
        Axis.ragged(axis.dim, axis.size, found)._replace(step=axis.step)
        for axis, found in zip(first.times, counts, strict=True)
    )
    return Layout(first.scope, tuple(rows), Axis(dim, len(rows)), tuple(times))


def _along_time(op: Operation, y: Tensor, parts: list[tuple[Tensor, Layout]], dim: int) -> Any:
    op.note_may_read_padding()
    rest = [own.with_times(axis for axis in own.times if axis.dim != dim) for _, own in parts]
    layout = op.merged(rest) if any(own.axes for own in rest) else op.layout.with_times(())
    require(layout.rows)
    sizes = [x.size(dim) for x, _ in parts]
    counts = [
        only_time(own, x, dim).counts if own.on([dim]) else [x.size(dim)] * len(layout.rows)
        for x, own in parts
    ]
    axis = Axis.ragged(dim, y.size(dim), map(sum, zip(*counts, strict=True)))
    layout = layout.with_times([*layout.times, axis])
    if any(min(own) < size for own, size in zip(counts[:-1], sizes, strict=False)):
        op.may_move_frames()
        starts, index = [0, *accumulate(sizes)], []
        for row in zip(*counts, strict=True):
            own = [torch.arange(s, s + n, device="cpu") for s, n in zip(starts, row, strict=False)]
            index.append(torch.cat([*own, own[0].new_zeros(axis.size - sum(row))]))
        y = layout.take(y, axis, torch.stack(index))
    return op.result(y, layout, is_shared=True)

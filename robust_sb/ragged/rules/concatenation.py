"""Operators that join tensors: along their features, as more rows, or along time."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import LostError, Operation, only_time, require, rule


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
    op.note_sensitive()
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

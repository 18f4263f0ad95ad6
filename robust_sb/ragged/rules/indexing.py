"""Operators that pick or set parts of a tensor, along the batch, time or any other dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import LostError, Operation, only_time, require, rule, without
from robust_sb.ragged.rules.pointwise import aligned
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import layout_of, mark, mark_in_place

ALL = slice(None)


@rule("getitem", takes_sizes=True)
def _get(op: Operation, x: Tensor, index: Any) -> Any:
    if layout_of(x) is None:  # A table, and a ragged index.
        (index,) = index if isinstance(index, tuple) else (index,)
        require(isinstance(index, Tensor) and index.dtype != torch.bool)
        return op.run_sharing(op.layout, must_fill=True)
    y, layout = _picked(op, x, index, op.run)
    return op.result(y, layout)


@rule("narrow", takes_sizes=True)
def _narrow(op: Operation, input: Tensor, dim: int, start: int, length: int) -> Any:
    stop = start + length
    return _along(op, input, dim, slice(start, None if int(start) < 0 == int(stop) else stop))


@rule("select index_select", takes_sizes=True)
def _select(op: Operation, input: Tensor, dim: int, index: Any) -> Any:
    return _along(op, input, dim, index) if layout_of(input) else op.run()


def _along(op: Operation, x: Tensor, dim: int, item: Any) -> Any:
    return op.result(*_picked(op, x, (*[ALL] * (dim % x.dim()), item), op.run))


@rule("split chunk tensor_split split_with_sizes unbind", takes_sizes=True)
def _split(op: Operation, input: Tensor, *args: Any, dim: int = 0, **_: Any) -> Any:
    place = 0 if op.name == "unbind" else 1
    dim = (args[place] if len(args) > place else dim) % input.dim()
    layout, parts, is_gone = op.layout, op.run(), op.name == "unbind"
    if any(axis.frames for axis in layout.on([dim])):
        op.may_move_frames()
        require(False)
    require(not any(size.is_padded for size in op.sizes))
    if not layout.on([dim]):
        return op.result(parts, without(layout, [dim]) if is_gone else layout)
    require(layout.batch and layout.batch.fills_its_dim(input))
    results, start = [], 0
    for part in parts:
        count = 1 if is_gone else part.size(dim)
        own = layout.taking(range(start, start + count), dim)
        results.append(op.result(part, without(own, [dim]) if is_gone else own))
        start += count
    return tuple(results)


def _items(x: Tensor, index: Any) -> list[tuple[Any, Any]]:
    """Each item of an index with the dimension of ``x`` that it applies to, None for a new one."""
    items = list(index) if isinstance(index, tuple) else [index]
    items = [int(i) if isinstance(i, Tensor) and _is_number(i) else i for i in items]
    items = [i if _is_basic(i) else torch.as_tensor(i) for i in items]
    taken = [0 if i is None or i is ... else _span(i) for i in items]
    if not any(item is ... for item in items):
        items, taken = [*items, ...], [*taken, 0]
    found: list[tuple[int | None, Any]] = []
    dim = 0
    for item, span in zip(items, taken, strict=True):
        if item is ...:
            span = x.dim() - sum(taken)
            found += [(dim + offset, ALL) for offset in range(span)]
        else:
            found.append((None if item is None else dim, item))
        dim += span
    return found


def _is_number(item: Tensor) -> bool:
    return item.dim() == 0 and item.dtype != torch.bool


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, int | slice | Tensor)


def _span(item: Any) -> int:
    return item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def _picked(op: Operation, x: Any, index: Any, run: Callable[[], Tensor]) -> tuple[Tensor, Layout]:
    """``x[index]``, which ``run`` gives as stock does, and its layout."""
    layout, items = x.row_layout, _items(x, index)
    arrays = [(dim, item) for dim, item in items if isinstance(item, Tensor)]
    if len(arrays) > 1 or any(
        item.dim() != 1 or any(axis.frames for axis in layout.on([dim])) for dim, item in arrays
    ):
        return _picked_freely(op, x, index, run)

    places: dict[int, int] = {}  # The dimensions that stay, and where.
    moved: dict[int, Any] = {}  # Those along which the rows start at other places.
    kept = [(dim, item) for dim, item in items if not isinstance(item, int)]
    places.update((dim, place) for place, (dim, _) in enumerate(kept) if dim is not None)
    for dim, item in items:
        if dim is None or (isinstance(item, slice) and _is_all(item)):
            continue
        if layout.batch and layout.on([dim]) == [layout.batch]:
            continue
        if layout.on([dim]) or _has_size(item):
            is_plain = not layout.on([dim])
            axis = None if is_plain else only_time(layout, x, dim)
            counts = axis.counts if axis else [x.size(dim)] * len(layout.rows)
            after, ranges = _cut(op, item, counts, x.size(dim))
            if ranges:
                moved[dim] = ranges
            new = after and after._replace(dim=dim)
            if axis and new and new.counts == axis.counts:
                new = new._replace(frames=axis.frames)
            times = layout.times if axis or not new else (*layout.times, new)
            layout = layout.swapped(axis, new) if axis else layout.with_times(times)

    y = _picked_by_row(x, items, moved) if moved else run()
    if (batch := layout.batch) and not _is_all(item := dict(items)[batch.dim]):
        require(batch.fills_its_dim(x))
        item = item.cpu() if isinstance(item, Tensor) else item
        rows = torch.arange(batch.size, device="cpu")[item].flatten().tolist()
        if not rows:
            return y, Layout(layout.scope)
        layout = layout.taking(rows, batch.dim)
    return y, layout.moved(places.get)


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _has_size(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return any(isinstance(part, PaddedSize) for part in parts)


def _cut(op: Operation, item: Any, counts: Sequence[int], size: int) -> tuple[Axis | None, Any]:
    """The axis that ``item`` leaves, and each row's own entries if they are not stock's."""
    op.note_may_read_padding()
    if isinstance(item, int):
        own = [i + n if i < 0 else i for i, n in zip(op.for_rows(item), counts, strict=True)]
        if any(not 0 <= i < n for i, n in zip(own, counts, strict=True) if n):
            raise LostError("reads a frame that some rows do not have")
        is_stocks = set(own) == {int(item) % size}
        return None, None if is_stocks else [range(i, i + 1) for i in own]
    ends = [int(e) if isinstance(e, Tensor) else e for e in (item.start, item.stop, item.step)]
    stock = range(size)[slice(*(None if end is None else int(end) for end in ends))]
    ranges = [
        range(n)[slice(*own)] for n, *own in zip(counts, *map(op.for_rows, ends), strict=True)
    ]
    require(max(map(len, ranges)) <= len(stock))
    is_stocks = all(own == stock[: len(own)] for own in ranges)
    if not is_stocks and _has_size(item):
        op.may_move_frames()
    return Axis.ragged(0, len(stock), map(len, ranges)), None if is_stocks else ranges


def _picked_by_row(x: Any, items: list[tuple[int | None, Any]], moved: dict[int, Any]) -> Tensor:
    """Index where each row needs other positions, as ``x[:, -1]`` does for its last frame."""
    layout, index = x.row_layout, []
    for dim, item in items:
        if dim in moved:
            width = 1 if isinstance(item, int) else len(range(x.size(dim))[item])
            rows = [[*own, *[0] * (width - len(own))] for own in moved[dim]]
            entries = torch.tensor(rows, device="cpu").clamp(min=0)
            x = layout.take(x, Axis(dim, x.size(dim)), entries)
            item = 0 if isinstance(item, int) else ALL
        index.append(item)
    return x[tuple(index)]


def _picked_freely(op: Operation, x: Any, index: Any, run: Any) -> tuple[Tensor, Layout]:
    """Indexing by a mask or by several tensors is exact if it picks no padding."""
    layout, y = x.row_layout, run()
    if layout.is_padded and layout.padding(x).expand(x.shape)[index].any():
        raise LostError("picks entries from the padding")
    return y, Layout(layout.scope)


@rule("masked_select")
def _masked_select(op: Operation, input: Tensor, mask: Tensor) -> Any:
    if layout_of(input) is None:
        return op.run()
    return op.result(*_picked_freely(op, input, mask.expand(input.shape), op.run))


@rule("gather take_along_dim")
def _gather(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    index = next(x for x in op.tensors[1:] if not x.is_floating_point())
    dim = next(v for v in (*args, *kwargs.values()) if isinstance(v, int)) % input.dim()
    layout, picked = op.layout_of(input), op.layout_of(index)
    y = op.run(lambda x: picked.fill(x) if x is index else x)
    if layout.batch and layout.batch.dim == dim:
        raise LostError("picks across the rows")
    rest = layout.with_times(axis for axis in layout.times if axis.dim != dim)
    require(all(y.size(axis.dim) == input.size(axis.dim) for axis in rest.axes))
    after = op.merged([rest, aligned(picked, index, y.shape)])
    if any(axis.is_padded for axis in layout.on([dim])):
        padding = layout.padding(input, layout.on([dim])).expand(input.shape)
        read = op.run(lambda x: picked.fill(x) if x is index else padding)
        if after.fill(read, False).any():
            # The recipe has moved each row's frames by its own lengths, such as to reverse them.
            if picked.times or read.shape != padding.shape or not read.equal(padding):
                raise LostError("picks entries from the padding")
            after = layout
    return op.result(y, after, is_shared=True)


@rule("scatter scatter_add")
def _scatter(op: Operation, input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Any:
    """Along an axis that is neither the batch nor time, as when labels are made one-hot."""
    dim %= input.dim()
    sizes = {(*x.shape[:dim], *x.shape[dim + 1 :]) for x in op.tensors}
    layout = op.merged(map(op.layout_of, op.tensors))
    require(len(sizes) == 1 and not layout.on([dim]))
    picked = op.layout_of(index).fill(index)
    return op.result(op.run(lambda x: picked if x is index else x), layout, is_shared=True)


@rule("index_add")
def _add_at(op: Operation, input: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Any:
    layout, added, dim = op.layout_of(input), op.layout_of(source), dim % input.dim()
    require(layout.times and layout.batch == added.batch and not layout_of(index))
    require(not (layout.batch and layout.batch.dim == dim))
    if any(axis.is_padded for axis in added.on([dim])):  # As in overlap-add.
        op.doubt("takes a row's indices to be the first of the batch's")
    y = op.run(lambda x: added.fill(x) if x is source else x)
    return op.result(y, layout, is_shared=True)


@rule("setitem", takes_sizes=True)
def _set(op: Operation, x: Any, index: Any, value: Any) -> None:
    layout, given, items = op.layout_of(x), op.layout_of(value), _items(x, index)
    if any(isinstance(item, Tensor) for _, item in items):
        if given.is_padded:
            raise LostError("writes padded rows by a tensor of indices")
        return op.run()
    for dim, item in items:  # Each row's part must lie where stock writes it.
        if any(axis.frames for axis in layout.on([dim])) and not _is_all(item):
            axis = only_time(layout, x, dim)
            is_forward = isinstance(item, int) and not _has_size(item) and item >= 0
            require(is_forward or not _cut(op, item, axis.counts, axis.size)[1])
            require(not _has_size(item) or given.times or not isinstance(item, slice))
    op.run()
    if given.times and not isinstance(x, torch.nn.Parameter):
        mark_in_place(x, _after_writing(op, x, items, aligned(given, value, x[index].shape)))


def _after_writing(op: Operation, x: Tensor, items: Any, given: Layout) -> Layout:
    """The layout after an assignment: the dimensions that a ragged value fills become ragged."""
    layout = op.layout_of(x)
    kept = [(dim, item) for dim, item in items if not isinstance(item, int)]
    is_whole = all(_is_all(kept[axis.dim][1]) for axis in given.times)
    given = given.moved(lambda place: kept[place][0])
    if layout.times and not is_whole:
        return layout
    if given.batch and given.batch.fills_its_dim(x):
        times = []
        for axis in given.times:
            start, _, step = dict(kept)[axis.dim].indices(x.size(axis.dim))
            if step != 1 or start + axis.size != x.size(axis.dim):
                break
            times.append(axis.recounted(x.size(axis.dim), [start + n for n in axis.counts]))
        else:
            return given.with_times(times)
    elif layout.batch and layout.batch.fills_its_dim(x) and layout.times:
        rows = torch.arange(len(layout.rows), device="cpu")[dict(items)[layout.batch.dim]]
        for axis in given.times:
            old = only_time(layout, x, axis.dim)
            counts = torch.tensor(old.counts, device="cpu")
            counts[rows] = torch.tensor(axis.counts, device="cpu").squeeze()
            layout = layout.swapped(old, old.recounted(old.size, counts.tolist()))
        return layout
    loss = op.layout.scope.lose("an assignment fills part of a tensor that has no lengths")
    return Layout(op.layout.scope, loss=loss)


@rule("flip fliplr flipud roll", takes_sizes=True)
def _move(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    layout, given = op.layout, [*args, *kwargs.values()]
    if op.name == "roll":
        shifts, dims = ([v] if isinstance(v, int) else v for v in given)
    else:
        dims = {"fliplr": [1], "flipud": [0]}.get(op.name) or given
        shifts = dims = dims[0] if isinstance(dims[0], tuple | list) else dims
    y = input
    for shift, dim in zip(shifts, (dim % input.dim() for dim in dims), strict=True):

        def move(x: Tensor, dim: int, shift: int = shift) -> Tensor:
            return x.roll(shift, dim) if op.name == "roll" else x.flip(dim)

        if any(axis.frames for axis in layout.on([dim])):
            op.may_move_frames()
            require(not op.sizes)
            axis = only_time(layout, y, dim)
            index = torch.arange(axis.size, device="cpu").repeat(len(layout.rows), 1)
            for row, count in zip(index, axis.counts, strict=True):
                row[:count] = move(row[:count], 0)
            y = layout.take(y, axis, index)
            continue
        require(not op.sizes)
        if layout.batch and layout.batch.dim == dim:
            require(layout.batch.fills_its_dim(y))
            layout = layout.taking(move(torch.arange(y.size(dim), device="cpu"), 0).tolist(), dim)
        y = move(y, dim)
    return mark(y, layout)

"""Put the results of rows, or of groups of rows, together as one batch."""

from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from robust_sb.compat.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from robust_sb.core.lengths import is_plain_cpu, upload
from robust_sb.core.padding import extend
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.tensor import mark, plain

SQUEEZED = -1  # The batch axis is the first, and a single row has lost it.
Groups = list[list[int]]  # The rows of each.
T = TypeVar("T")


class NotByRowError(RuntimeError):
    """The results of single rows do not make a batch."""


def one_batch(
    parts: Sequence[Tensor], dim: int, shape: Sequence[int], groups: Groups | None = None
) -> Tensor:
    """``parts`` joined along ``dim``, with zeros up to ``shape`` on the other axes.

    ``groups`` has each part's places along ``dim``. By default they follow one another.
    """
    if groups is None:  # For many parts: the gradient of each assignment is as large as the batch.
        for other in set(range(len(shape))) - {dim}:
            size = shape[other]
            parts = [extend(x, other, size) if x.size(other) < size else x for x in parts]
        return torch.cat(list(parts), dim)
    if is_plain_cpu(parts[0]):  # NumPy's zeros cost nothing until they are written.
        blank = np.zeros((*shape[:-1], shape[-1] * parts[0].element_size()), np.uint8)
        y = torch.from_numpy(blank).view(parts[0].dtype)
    else:
        y = parts[0].new_zeros(shape)
    for rows, part in zip(groups, parts, strict=True):
        places = upload(torch.tensor(rows, device="cpu"), y.device)
        y[tuple(places if i == dim else slice(n) for i, n in enumerate(part.shape))] = part
    return y


def joined_groups(outputs: list[Any], groups: Groups, batch_dim: int | None = None) -> Any:
    """The outputs of these ``groups`` of rows as the batch's, with plain tensors.

    Raises ``NotByRowError`` if an output does not show which of its entries belong to which row.
    """
    (columns, spec), sizes = _columns(outputs), list(map(len, groups))

    def join(parts: list[Any]) -> Any:
        if all(part is None for part in parts):
            return None
        if _lists_rows(parts, sizes):
            return _in_order(parts, groups)
        shapes = [part.shape if isinstance(part, Tensor) else () for part in parts]
        axes = [list(seen) for seen in zip(*shapes, strict=True)]
        dims = [i for i, seen in enumerate(axes) if seen == sizes and batch_dim in (i, None)]
        if len(dims) != 1:
            raise NotByRowError("its result has no one axis for the rows")
        shape = [(sum if i == dims[0] else max)(seen) for i, seen in enumerate(axes)]
        return one_batch(parts, dims[0], shape, groups)

    return tree_unflatten(list(map(join, columns)), spec)


def joined_like(results: list[Any], like: Any, layout: Layout, source: Sequence[int]) -> Any:
    """One operator's results, in the shapes of ``like``, which it gave on the padded batch.

    ``layout`` and ``source`` are the layout and the shape of its input.
    """
    models, spec = tree_flatten(like)
    columns = _columns(results)[0]
    if len(columns) != len(models):
        raise NotByRowError("the number of its results depends on the length")
    joined = []
    for model, parts in zip(models, columns, strict=True):
        if isinstance(model, Tensor):
            batch = layout.batch and _batch_like(parts, model.shape, layout.batch, source)
            model = joined_along(parts, layout, batch, model.shape)
        joined.append(model)
    return tree_unflatten(joined, spec)


def joined(results: list[Any], layout: Layout, dims: Sequence[int | None] | None = None) -> Any:
    """A function's results. None stands for an empty row, which gets zeros.

    ``dims`` has each output's batch axis, which is otherwise the first. Lists and dicts that hold
    no tensor, such as transcripts, are put end to end. A scalar is the mean, and any other output
    with no batch axis is the longest row's.
    """
    ran = [row for row, result in enumerate(results) if result is not None]
    columns, spec = _columns([results[row] for row in ran])
    if dims and len(dims) != len(columns):
        raise NotByRowError("the number of its results depends on the length")
    counts = layout.times[0].counts if layout.times else [0] * len(results)
    longest = max(range(len(ran)), key=lambda i: counts[ran[i]])
    outputs = []
    for number, parts in enumerate(columns):
        if not isinstance(first := parts[0], Tensor):
            outputs.append(_joined_text(parts, longest))
            continue
        has_rows = first.dim() and len(set(map(len, parts))) == 1
        if (dim := dims[number] if dims else 0 if has_rows else None) is None:
            is_scalar = first.dim() == 0 and first.is_floating_point()
            outputs.append(torch.stack(parts).mean() if is_scalar else parts[longest])
        else:
            if dim == SQUEEZED:
                dim, parts = 0, [part.unsqueeze(0) for part in parts]
            by_row = dict(zip(ran, parts, strict=True))
            empty = _empty_like(parts, dim)
            parts = [by_row.get(row, empty) for row in range(len(results))]
            batch = Axis(dim, len(parts), 1 if dims else parts[0].size(dim))
            outputs.append(joined_along(parts, layout, batch, _padded_shape(parts, layout)))
    return tree_unflatten(outputs, spec)


def flattened(output: object) -> tuple[list[Any], Any]:
    """The leaves of an output. A list or dict that holds no tensor is one leaf."""
    return tree_flatten(output, is_leaf=_is_text)


def is_opaque(leaf: object) -> bool:
    """Whether a leaf of an output may hold rows that we cannot mark or join."""
    return not isinstance(leaf, Tensor | Number | str | list | Mapping | None)


def _is_text(value: object) -> bool:
    is_container = isinstance(value, list | Mapping)
    return is_container and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _columns(results: list[Any]) -> tuple[list[list[Any]], Any]:
    flat = [flattened(plain(result)) for result in results]
    if len({len(leaves) for leaves, _ in flat}) > 1:
        raise NotByRowError("the number of its results depends on the length")
    columns = [list(column) for column in zip(*(leaves for leaves, _ in flat), strict=True)]
    for column in columns:
        if len({part.dim() if isinstance(part, Tensor) else None for part in column}) > 1:
            raise NotByRowError("the rank of its result depends on the length")
    return columns, flat[0][1]


def _lists_rows(parts: list[Any], sizes: list[int]) -> bool:
    return [len(part) if isinstance(part, list) else None for part in parts] == sizes


def _in_order(parts: list[list[T]], groups: Groups) -> list[T]:
    by_row = dict(zip(chain(*groups), chain(*parts), strict=True))
    return [by_row[row] for row in sorted(by_row)]


def _joined_text(parts: list[Any], longest: int) -> Any:
    if _lists_rows(parts, [1] * len(parts)):
        return [part[0] for part in parts]
    if isinstance(parts[0], dict) and any(part.keys() != parts[0].keys() for part in parts):
        return {key: value for part in parts for key, value in part.items()}
    return parts[longest]


def _batch_like(
    parts: Sequence[Tensor], shape: Sequence[int], before: Axis, source: Sequence[int]
) -> Axis:
    if parts[0].dim() != len(shape):
        raise NotByRowError("its result has no axis for the rows")
    dims = [d for d, n in enumerate(shape) if all(p.size(d) * len(parts) == n for p in parts)]
    simple = [dim for dim in dims if shape[dim] == len(parts)]
    if simple:
        return Axis(before.dim if before.dim in simple else simple[0], len(parts))
    for dim in dims:
        if shape[dim] == source[before.dim]:  # It is still folded as it was.
            return before._replace(dim=dim)
    raise NotByRowError("its result has no axis for the rows")


def _empty_like(parts: Sequence[Tensor], batch_dim: int) -> Tensor:
    sizes = zip(*(part.shape for part in parts), strict=True)
    return parts[0].new_zeros([seen[0] if len(set(seen)) == 1 else 0 for seen in sizes])


def _padded_shape(parts: Sequence[Tensor], layout: Layout) -> list[int]:
    """An axis on which each row kept its count gets the input's size. Others fit the longest."""
    known = {tuple(axis.counts): axis.size for axis in layout.times}
    sizes = zip(*(part.shape for part in parts), strict=True)
    return [known.get(seen, max(seen)) if max(seen) > 1 else max(seen) for seen in sizes]


def joined_along(
    parts: Sequence[Tensor], layout: Layout, batch: Axis | None, shape: Sequence[int]
) -> Tensor:
    """The rows' ``parts`` along a ``batch`` axis, and padded to ``shape`` on the others."""
    if parts[0].dim() != len(shape):
        raise NotByRowError("the rank of its result depends on the length")
    times = []
    for dim, size in enumerate(shape):
        counts = [part.size(dim) for part in parts]
        if (batch and dim == batch.dim) or set(counts) == {size}:
            continue
        if max(counts) > size:
            raise NotByRowError("a row alone gives more than the padded batch does")
        same = [axis.frames for axis in layout.times if axis.counts == counts]
        times.append(Axis(dim, size, 1, same[0]) if same else Axis.ragged(dim, size, counts))
    if batch:
        folded = [part.unflatten(batch.dim, (-1, 1, batch.step)) for part in parts]
        sizes = [*shape[: batch.dim], 0, 0, 0, *shape[batch.dim + 1 :]]
        y = one_batch(folded, batch.dim + 1, sizes).flatten(batch.dim, batch.dim + 2)
    else:
        y = one_batch([parts[0].unsqueeze(0)], 0, [1, *shape])[0]
    if y.dim() == 0:
        return y
    return mark(y, Layout(layout.scope, layout.rows, batch if len(parts) > 1 else None, (*times,)))

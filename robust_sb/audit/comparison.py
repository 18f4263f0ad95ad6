"""Find the rows and frames in a call's output, and compare a row with what it gives alone."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_sb.audit.arguments import Arguments
from robust_sb.compat.torch_internals import tree_map
from robust_sb.ragged.joining import SQUEEZED, is_opaque
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import LostLengths, Scope
from robust_sb.ragged.tensor import layout_of, mark_input, plain

# Relative to the largest value. Audits run in fp32 or wider, so this serves every device.
TOLERANCE, TOLERANCE_IN_FP64 = 2e-4, 1e-6
_SMALL = 1e-2  # Smaller outputs are judged as if they were this large, since they may be all noise.
_TIES = 0.02  # The share of integers, such as an argmax's, that rounding may change.

Path = tuple[Hashable, ...]  # The keys, indices and fields that lead to one part of an output.


class Pair(NamedTuple):
    """One tensor of the batch's output, a row's part of it, and the same tensor alone.

    ``own`` is None if the part cannot have the shape that the row has alone.
    """

    batched: Tensor
    own: Tensor | None
    alone: Tensor
    path: Path = ()

    @property
    def difference(self) -> float:
        """The largest difference. NaN in the batch is infinite, unless the row has it alone too."""
        if self.own is None:
            return math.inf
        own, alone = self.own.detach(), self.alone.detach().to(self.own.device)
        if not own.numel():
            return 0.0
        if not (own.is_floating_point() or own.is_complex()):
            return 0.0 if (own != alone).float().mean() <= _TIES else math.inf
        gaps = (own - alone).abs().nan_to_num(math.inf, math.inf)
        return float(gaps.masked_fill((own == alone) | alone.isnan(), 0).max())

    @property
    def gap(self) -> float:
        """The ``difference``, relative to the largest value."""
        if not (difference := self.difference) or math.isinf(difference):
            return difference
        return difference / max(float(self.alone.detach().abs().nan_to_num(0, 0).max()), _SMALL)

    @property
    def is_close(self) -> bool:
        """Whether rounding explains the gap."""
        return self.gap <= (TOLERANCE_IN_FP64 if self.alone.dtype == torch.float64 else TOLERANCE)

    @property
    def by_how_much(self) -> str:
        """Completes "a row differs from itself alone ..."."""
        return "in its length" if self.own is None else f"by {self.gap:.2g}"

    @property
    def is_relative_lengths(self) -> bool:
        """Whether it is 1 alone and at most 1 in the batch, as relative lengths are."""
        if self.alone.shape != (1,) or not self.alone.is_floating_point():
            return False
        return self.alone.item() == 1 and bool(((self.batched >= 0) & (self.batched <= 1)).all())

    def pairs_rows(self, rows: int) -> bool:
        """Whether the batch has two axes for its ``rows``, as a matrix of similarities does."""
        sizes = zip(plain(self.batched).shape, self.alone.shape, strict=False)
        return sum(both == (rows, 1) for both in sizes) > 1

    def knowing_its_lengths(self) -> "Pair":
        """This pair, which now differs if the batch's tensor has padding that its layout lacks."""
        layout, shape = layout_of(self.batched), plain(self.batched).shape
        if self.alone.dim() != len(shape) or not self.alone.is_floating_point():
            return self
        known = {axis.dim for axis in layout.axes} if layout else set()
        unknown = {dim for dim, size in enumerate(shape) if size != self.alone.size(dim)} - known
        return self if len(unknown) <= (not (layout and layout.batch)) else self._replace(own=None)


def by_path(output: object, kind: type = object, path: Path = ()) -> dict[Path, Any]:
    """The parts of nested tuples, lists, dicts and dataclasses that are of this ``kind``."""
    if isinstance(output, Mapping | tuple | list):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
    elif is_dataclass(output):
        items = ((field.name, getattr(output, field.name)) for field in fields(output))  # type: ignore[assignment]
    else:
        return {path: output} if isinstance(output, kind) else {}
    return {at: x for key, part in items for at, x in by_path(part, kind, (*path, key)).items()}


def is_same(one: object, other: object) -> bool:
    """Whether two parts of outputs agree, but for rounding and for the padding of the first."""
    if isinstance(one, float | np.ndarray) and isinstance(other, float | np.ndarray):
        one, other = torch.as_tensor(one).float(), torch.as_tensor(other).float()
    if not isinstance(one, Tensor):
        return type(one) is type(other) and (is_opaque(one) or one == other)
    layout, one, other = layout_of(one), plain(one), plain(other)
    if not isinstance(other, Tensor) or one.shape != other.shape:
        return False
    one, other = (layout.fill(x) if layout else x for x in (one, other))
    return Pair(one, one, other).is_close and not (other.isnan() & ~one.isnan()).any()


def batch_dim(batched: Any, alone: Any, rows: int) -> int | None:
    """The axis for the rows, by the shape that one of them has alone."""
    if not (isinstance(batched, Tensor) and isinstance(alone, Tensor)):
        return None
    if batched.dim() != alone.dim():  # The row has lost its batch axis to a `squeeze`.
        return SQUEEZED if batched.dim() == alone.dim() + 1 and len(batched) == rows else None
    sizes = enumerate(zip(plain(batched).shape, plain(alone).shape, strict=True))
    return next((dim for dim, both in sizes if both == (rows, 1)), None)


def pairs(batched: Any, alone: Any, row: int, rows: int) -> list[Pair]:
    """The tensors of two outputs that can be compared. One with no axis for the rows cannot."""
    batch, own, found = by_path(batched, Tensor), by_path(plain(alone), Tensor), []
    for path, x in own.items():
        listed = {key for *at, key in (p for p in batch if p) if tuple(at) == path[:-1]}
        if rows > 1 and listed == {*range(rows)} and (*path[:-1], 1) not in own:
            y = batch[(*path[:-1], row)]  # The output lists a tensor for each row.
            found.append(Pair(y, _cropped(plain(y), plain(x)), plain(x), path))
        elif path in batch and (part := _row_of(batch[path], x, row, rows)) is not None:
            found.append(Pair(batch[path], _cropped(part, plain(x), batch[path]), plain(x), path))
    return found


def _row_of(batched: Tensor, alone: Tensor, row: int, rows: int) -> Tensor | None:
    layout, x = layout_of(batched), plain(batched)
    if layout and layout.axes and len(layout.rows) == rows:
        return layout.split(x)[row]
    dim = batch_dim(x, alone, rows)
    return None if dim is None else x[row] if dim == SQUEEZED else x.narrow(dim, row, 1)


def _cropped(part: Tensor, alone: Tensor, batched: Tensor | None = None) -> Tensor | None:
    """The start of a row's part, if that has padding which its tensor's layout does not show."""
    if part.dim() != alone.dim():
        return part.reshape(alone.shape) if part.squeeze().shape == alone.squeeze().shape else None
    layout = layout_of(batched)
    known = {axis.dim for axis in layout.times} if layout else set()
    for dim, size in enumerate(alone.shape):
        if size > part.size(dim) or (dim in known and size < part.size(dim)):
            return None
        part = part.narrow(dim, 0, size)
    return part


class Axes(NamedTuple):
    """An output's batch dimension, and each ragged one with the number of its input axis."""

    batch_dim: int | None = None
    times: tuple[tuple[int, int], ...] = ()


def axes_like(layout: Layout, y: Tensor, arguments: Arguments) -> Axes | None:
    """The axes of ``y`` by the ``layout`` that the ragged tensor gave it, if it has the input's."""
    inputs = [(axis.size, axis.counts) for axis in arguments.times]
    if layout.axes and layout.rows != arguments.layout.rows:
        return None
    if not all(axis.dim < y.dim() and axis.fills_its_dim(y) for axis in layout.axes):
        return None
    if any((axis.size, axis.counts) not in inputs for axis in layout.times):
        return None
    times = tuple((axis.dim, inputs.index((axis.size, axis.counts))) for axis in layout.times)
    return Axes(layout.batch.dim if layout.batch else None, times)


def axes_from(alone: Mapping[int, Any], y: Tensor, arguments: Arguments) -> Axes | None:
    """The axes of ``y`` by the shapes that it has for some padded rows ``alone``, if they tell."""
    if y.dim() == 0:
        return Axes()
    if not alone or not all(isinstance(x, Tensor) and x.dim() == y.dim() for x in alone.values()):
        return None
    dim, times = batch_dim(y, next(iter(alone.values())), len(arguments)), []
    for other in range(y.dim()):
        sizes = [x.size(other) for x in alone.values()]
        if other != dim and set(sizes) != {y.size(other)}:
            inputs = [(axis.size, [axis.counts[row] for row in alone]) for axis in arguments.times]
            if dim is None or (y.size(other), sizes) not in inputs:
                return None
            times.append((other, inputs.index((y.size(other), sizes))))
    return Axes(dim, tuple(times))


def with_lengths(
    output: object, axes: Mapping[Path, Axes], arguments: Arguments, scope: Scope, label: str
) -> Any:
    """``output``, in which each tensor that has ``axes`` is ragged."""
    layouts = {}
    for path, y in by_path(output).items():
        if isinstance(y, Tensor) and y.dim() and path in axes:
            layout = _layout(y, axes[path], arguments.times, arguments.layout.rows, scope)
            place = f"{label}, whose output has changed its shape"
            message = f"The lengths were lost at {place}. Put them on again with robust_sb.carry."
            layouts[id(y)] = layout or Layout(scope, loss=LostLengths(place, message, False))
    return tree_map(lambda y: mark_input(y, layouts[id(y)]) if id(y) in layouts else y, output)


def _layout(
    y: Tensor, axes: Axes, inputs: Sequence[Axis], rows: tuple[int, ...], scope: Scope
) -> Layout | None:
    if axes == Axes():
        return Layout(scope)
    sizes = dict(enumerate(y.shape))
    batch = None if axes.batch_dim is None else Axis(axes.batch_dim, len(rows))
    if batch and sizes.get(batch.dim) != len(rows):
        return None
    # Packing and unpacking leaves the longest row's size, which may be less than the input's.
    if any(sizes.get(dim) not in (inputs[i].size, max(inputs[i].counts)) for dim, i in axes.times):
        return None
    times = tuple(Axis(dim, sizes[dim], 1, inputs[i].frames) for dim, i in axes.times)
    return Layout(scope, rows, batch, times)

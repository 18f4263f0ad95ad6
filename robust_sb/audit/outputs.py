"""Where the outputs of a call on plain tensors have their rows and frames."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from robust_sb.audit.arguments import Arguments
from robust_sb.audit.comparison import Path, batch_dim, by_path
from robust_sb.compat.torch_internals import tree_map
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import Loss, Scope
from robust_sb.ragged.tensor import begin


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
    output: Any, axes: Mapping[Path, Axes], arguments: Arguments, scope: Scope, label: str
) -> Any:
    """``output``, in which each tensor that has ``axes`` is ragged."""
    layouts = {}
    for path, y in by_path(output).items():
        if isinstance(y, Tensor) and y.dim() and path in axes:
            layout = _layout(y, axes[path], arguments.times, arguments.layout.rows, scope)
            place = f"{label}, whose output has changed its shape"
            message = f"The lengths were lost at {place}. Put them on again with robust_sb.carry."
            layouts[id(y)] = layout or Layout(scope, loss=Loss(place, message, False))
    return tree_map(lambda y: begin(y, layouts[id(y)]) if id(y) in layouts else y, output)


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

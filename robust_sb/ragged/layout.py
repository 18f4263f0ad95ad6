"""Which entries of a padded tensor belong to which row, and which of them are padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from operator import attrgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import as_plain_tensors
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_eager, upload
from robust_sb.core.tails import Tails, repays_slicing, without_padding
from robust_sb.ragged.notices import LostLengths, Scope

_IS_PADDED = attrgetter("is_padded")


class Axis(NamedTuple):
    """The batch axis of a tensor, or with ``frames`` one of its ragged axes.

    A reshape can fold several axes into one dimension. Entry ``i`` of dimension ``dim`` is then at
    place ``i // step % size`` of this axis.
    """

    dim: int
    size: int
    step: int = 1
    frames: Frames | None = None

    @staticmethod
    def ragged(dim: int, size: int, counts: Iterable[int]) -> "Axis":
        """An axis that has its dimension to itself, on which the rows have ``counts`` entries."""
        return Axis(dim, size, 1, Frames(torch.tensor(list(counts), device="cpu")))

    @property
    def counts(self) -> list[int]:
        assert self.frames is not None
        return self.frames.tolist()

    @property
    def is_padded(self) -> bool:
        return self.frames.shortest < self.size  # type: ignore[union-attr]

    def recounted(self, size: int, counts: Iterable[int]) -> "Axis":
        """This axis after an operator. Equal counts keep their ``Frames``, and so their masks."""
        counts = list(counts)
        if counts == self.counts:
            return Axis(self.dim, size, 1, self.frames)
        return Axis.ragged(self.dim, size, counts)

    def fills_its_dim(self, x: Tensor) -> bool:
        """Whether nothing else is folded into its dimension of ``x``."""
        return self.step == 1 and self.size == x.size(self.dim)

    def places(self, x: Tensor) -> Tensor:
        """Each entry's place on this axis, on the host, in a shape that broadcasts to ``x``."""
        places = torch.arange(x.size(self.dim), device="cpu") // self.step % max(self.size, 1)
        return places.view(-1, *[1] * (x.dim() - self.dim - 1))


@dataclass(frozen=True, slots=True)
class Layout:
    """A ragged tensor's batch and time axes. With no axes, the tensor has no padding."""

    scope: Scope
    rows: tuple[int, ...] = ()  # Each row's number in its first batch. Negative if rows were mixed.
    batch: Axis | None = None  # A single row needs none.
    times: tuple[Axis, ...] = ()
    loss: LostLengths | None = None  # Set if it may hold padding whose place is no longer known.

    @staticmethod
    def of(x: Tensor, frames: Frames, scope: Scope, rows: tuple[int, ...] = ()) -> "Layout":
        """The layout of ``x`` from the form that lengths take inside our layers."""
        batch = Axis(frames.batch_dim, len(frames)) if len(frames) > 1 else None
        has_time = frames.dim != frames.batch_dim and frames.dim < x.dim()
        times = (Axis(frames.dim, x.size(frames.dim), 1, frames),) if has_time else ()
        rows = rows if len(rows) == len(frames) else tuple(range(len(frames)))
        return Layout(scope, rows, batch, times)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.batch, *self.times) if self.batch else self.times

    @property
    def is_padded(self) -> bool:
        return any(map(_IS_PADDED, self.times))

    def frames(self, x: Tensor) -> Frames | None:
        """The reverse of ``of``. None unless there is one ragged axis, and nothing is folded."""
        if len(self.times) != 1 or not all(axis.fills_its_dim(x) for axis in self.axes):
            return None
        dim, frames = self.times[0].dim, self.times[0].frames
        if self.batch is None and (dim == 0 or x.size(0) != 1):
            return None
        return frames and frames.along(dim, self.batch.dim if self.batch else 0)

    def on(self, dims: Iterable[int]) -> list[Axis]:
        """The axes that lie in these dimensions."""
        dims = set(dims)
        return [axis for axis in self.axes if axis.dim in dims]

    def with_times(self, times: Iterable[Axis]) -> "Layout":
        return Layout(self.scope, self.rows, self.batch, tuple(times))

    def swapped(self, old: Axis, new: Axis | None) -> "Layout":
        """This layout with another ragged axis in place of ``old``, or with none."""
        return self.with_times(filter(None, (new if t is old else t for t in self.times)))

    def moved(self, to: Callable[[int], int | None]) -> "Layout":
        """The layout once each dimension has gone ``to`` another, or to None if it is gone."""

        def move(axis: Axis) -> Axis | None:
            return None if (dim := to(axis.dim)) is None else Axis(dim, *axis[1:])

        batch = self.batch and move(self.batch)
        if self.batch and not batch:
            return Layout(self.scope)
        return Layout(self.scope, self.rows, batch, tuple(filter(None, map(move, self.times))))

    def shifted(self, by: int) -> "Layout":
        """The layout once ``by`` dimensions have been put in front, as broadcasting does."""
        return self.moved(lambda dim: dim + by) if by else self

    def taking(self, places: Sequence[int], dim: int | None) -> "Layout":
        """The layout of the rows at these places in the batch, which then lie along ``dim``."""
        times = (Axis.ragged(t.dim, t.size, (t.counts[i] for i in places)) for t in self.times)
        times = (new._replace(step=old.step) for new, old in zip(times, self.times, strict=True))
        batch = Axis(dim, len(places)) if dim is not None and len(places) != 1 else None
        return Layout(self.scope, tuple(self.rows[i] for i in places), batch, tuple(times))

    def within(self, scope: Scope) -> "Layout":
        return replace(self, scope=scope)

    def note_short(self, is_short: Iterable[bool]) -> None:
        """Note the rows that are too short for an operator, and so would raise alone."""
        self.scope.short_rows.update(compress(self.rows, is_short))

    def by_row(self, values: Tensor, x: Tensor) -> Tensor:
        """Spread one value for each row into a shape that broadcasts to ``x``."""
        return values[self.batch.places(x)] if self.batch else values[0]

    def padding(self, x: Tensor, times: Iterable[Axis] | None = None, least: int = 0) -> Tensor:
        """True on the padding of ``x``, along ``times`` or all ragged axes. It has ``x``'s rank.

        A row counts as having at ``least`` this many entries.
        """
        return reduce(or_, [self._padding(x, t, least, x.device) for t in times or self.times])

    def host_padding(self, x: Tensor) -> Tensor:
        """``padding`` in main memory, where reading it waits for no device."""
        return reduce(or_, [self._padding(x, axis, 0, torch.device("cpu")) for axis in self.times])

    def fill(
        self, x: Tensor, value: Any = 0, times: Iterable[Axis] | None = None, least: int = 0
    ) -> Tensor:
        """``x`` with ``value`` in its padding. It selects, so NaN there cannot spread."""
        padded = [axis for axis in (self.times if times is None else times) if axis.is_padded]
        if not padded:
            return x
        is_all = not least and len(padded) == sum(axis.is_padded for axis in self.times)
        if is_all and isinstance(value, int | float):
            if value == 0 and getattr(x, "row_layout", None) is self and x.zero_padding():  # type: ignore[attr-defined]
                return x
            if tails := self.tails(x):
                return tails.filled(x, value)
            if x.requires_grad and is_eager():
                # A checkpoint may be recomputed in another of these ways, so none saves a tensor.
                (y := x.clone()).data.masked_fill_(self.padding(y), value)
                self.drop_gradient(y)
                return y
        # A clone keeps the order in memory, and with it the dropout mask that a seed gives next.
        fill = x.masked_fill if x.is_contiguous() else x.clone().masked_fill_
        return fill(self.padding(x, padded, least), value)

    def tails(self, x: Tensor) -> Tails | None:
        """The padding of ``x`` as slices, if it has that form and they are faster than a mask."""
        if not (self.batch and repays_slicing(x, self.batch.size)):
            return None
        padded = [axis for axis in self.times if axis.is_padded]
        if len(padded) == 1 and all(axis.fills_its_dim(x) for axis in self.axes):
            tails = Tails(self.batch.dim, padded[0].dim, padded[0].counts)
            return tails if max(tails.counts) <= padded[0].size else None
        return None

    def with_junk(self, x: Tensor) -> Tensor:
        """``x`` with a value in its padding that no result should equal by chance."""
        return self.fill(x, 0.7319) if x.is_floating_point() else x

    def drop_gradient(self, y: Any) -> None:
        """Have the backward pass put zeros in the padding of the gradient of ``y``."""
        if (node := y.grad_fn) is not None and self.is_padded:
            node.register_prehook(partial(self._without_padding, y.output_nr))

    def _without_padding(self, place: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        with as_plain_tensors():
            if (own := gradients[place]) is not None:
                tails = self.tails(own)
                own = (
                    without_padding(own, tails) if tails else own.masked_fill(self.padding(own), 0)
                )
        return *gradients[:place], own, *gradients[place + 1 :]

    def split(self, x: Tensor) -> list[Tensor]:
        """Each row as it would be alone: with a batch axis of size 1, and no padding."""
        is_simple = self.batch is not None and self.batch.fills_its_dim(x)
        # One split, since the gradient of each slice would be as large as the whole batch.
        parts = x.split(1, self.batch.dim) if self.batch and is_simple else [x] * len(self.rows)
        dims = {axis.dim for axis in (self.times if is_simple else self.axes)}
        rows = []
        for row, part in enumerate(parts):
            for dim in dims:
                part = self._own_part(part, dim, row)
            rows.append(part)
        return rows

    def take(self, x: Tensor, axis: Axis, index: Tensor) -> Tensor:
        """Pick entries along a ragged ``axis``, by a host index of shape ``[rows, entries]``."""
        shape = [*x.shape[: axis.dim], index.size(1), *x.shape[axis.dim + 1 :]]
        entries = torch.arange(index.size(1), device="cpu")
        entries = entries.view(-1, *[1] * (x.dim() - axis.dim - 1))
        index = index[self.batch.places(x) if self.batch else 0, entries]
        return x.gather(axis.dim, upload(index, x.device).expand(shape))

    def _own_part(self, x: Tensor, dim: int, row: int) -> Tensor:
        first, *others = self.on([dim])
        if first.frames and not others and first.fills_its_dim(x):
            return x.narrow(dim, 0, min(first.counts[row], first.size))
        keep = torch.ones(x.size(dim), dtype=torch.bool, device="cpu")
        for axis in (first, *others):
            places = axis.places(x).flatten()
            keep &= places < axis.counts[row] if axis.frames else places == row
        return x.index_select(dim, upload(keep.nonzero().squeeze(1), x.device))

    def _padding(self, x: Tensor, axis: Axis, least: int, device: torch.device) -> Tensor:
        assert axis.frames is not None

        def make() -> Tensor:
            counts = torch.tensor(axis.counts, device="cpu").clamp(min=least)
            mask = axis.places(x) >= self.by_row(counts, x)
            return upload(mask.view(*[1] * (x.dim() - mask.dim()), *mask.shape), device)

        shape, batch = x.shape, self.batch
        key = (
            axis[:3],
            shape[axis.dim],
            batch,
            batch and shape[batch.dim],
            len(shape),
            least,
            device,
        )
        return axis.frames.cached(key, make)

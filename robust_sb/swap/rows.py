"""Run any function on each row's own frames, and put the results together as a padded batch.

This is exact by construction, and needs no rule: the axes and counts are read off the results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import tree_flatten, tree_unflatten
from robust_sb.core.diagnosis import first_true, is_too_short
from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend

MAX_EXTENDED = 1 << 15


@dataclass
class Padded:
    """An argument that is to be cut to each row's frames."""

    tensor: Tensor
    frames: Frames


class NotByRowError(RuntimeError):
    """The results of single rows do not make a batch."""


class ByRow:
    """One call, of which at least one argument is ``Padded``. Rows of equal length run together.

    Other tensors with one entry for each row are dealt out too. A row that is too short for the
    function is extended with zeros to the least that runs, which ``extended`` then holds.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        self.leaves, self.spec = tree_flatten((args, kwargs))
        padded = [leaf for leaf in self.leaves if isinstance(leaf, Padded)]
        self.x, self.frames = padded[0].tensor, padded[0].frames
        self.size = self.x.size(self.frames.dim)
        self.leaves = [self._as_padded(leaf) for leaf in self.leaves]
        self.is_padded = any(
            min(p.frames.tolist()) < p.tensor.size(p.frames.dim) for p in padded if len(p.frames)
        )
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, counts in enumerate(zip(*(p.frames.tolist() for p in padded), strict=True)):
            groups.setdefault(counts, []).append(row)
        self.groups = [rows for counts, rows in groups.items() if counts[0]] or [*groups.values()]
        self.extended: int | None = None

    def run(self) -> tuple[Any, Frames]:
        """The function's output for the batch, and the frames of the first tensor in it."""
        if not self.is_padded:
            output = self._attempt([getattr(leaf, "tensor", leaf) for leaf in self.leaves])
            return output, _whole(output, self.frames)
        results = [tree_flatten(self._attempt(leaves)) for leaves in self._deal()]
        if len({len(leaves) for leaves, _ in results}) > 1:
            raise NotByRowError("its outputs differ in number from row to row")
        columns = [list(column) for column in zip(*(leaves for leaves, _ in results), strict=True)]
        places = [i for i, column in enumerate(columns) if isinstance(column[0], Tensor)]
        if not places:
            raise NotByRowError("it returns no tensor")

        rows = [len(group) for group in self.groups]
        shapes = {i: [part.shape for part in columns[i]] for i in places}
        counts = [min(self.frames.tolist()[group[0]], self.size) for group in self.groups]
        axes = {i: _batch_axes(shapes[i], rows) for i in places}
        unclear = any(len(axes[i]) > 1 and (i != places[0] or axes[i][0] != 0) for i in places)
        if unclear or len(rows) == 1:
            rows.append(2 if rows[0] == 1 else 1)
            counts.append(self.size)
            probed = self._probe(rows[-1])
            shapes = {i: [*shapes[i], probed[i].shape] for i in places}
            axes = {i: _batch_axes(shapes[i], rows) for i in places}
        if not axes[places[0]]:
            raise NotByRowError("its output has no axis with one entry for each row")

        joined = [column[counts.index(max(counts[: len(column)]))] for column in columns]
        found = None
        for i in places:
            if axes[i]:
                joined[i], frames = self._join(columns[i], shapes[i], counts, axes[i][0])
                found = found or frames
            elif columns[i][0].dim() == 0:  # Such as an auxiliary loss.
                joined[i] = sum(n * part for n, part in zip(rows, columns[i], strict=False))
                joined[i] = joined[i] / sum(map(len, self.groups))
        assert found is not None
        return tree_unflatten(joined, results[0][1]), found

    def _as_padded(self, leaf: Any) -> Any:
        """A tensor that starts as ``[batch, time]``, such as a mask, has the same frames."""
        if isinstance(leaf, Tensor) and leaf.shape[:2] == (len(self.frames), self.size):
            return Padded(leaf, self.frames.along(1))
        return leaf

    def _deal(self) -> list[list[Any]]:
        """Each group's arguments. One gather and a split keep the backward pass linear."""
        order = torch.tensor([row for group in self.groups for row in group], device="cpu")
        sizes = [len(group) for group in self.groups]

        def pieces(leaf: Any) -> Any:
            if isinstance(leaf, Padded):
                x, frames = leaf.tensor, leaf.frames
                parts = x.index_select(frames.batch_dim, order.to(x.device))
                counts = [min(frames.tolist()[g[0]], x.size(frames.dim)) for g in self.groups]
                return [
                    part.narrow(frames.dim, 0, count).clone(memory_format=torch.contiguous_format)
                    for part, count in zip(
                        parts.split(sizes, frames.batch_dim), counts, strict=True
                    )
                ]
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (len(self.frames),):
                return leaf.index_select(0, order.to(leaf.device)).split(sizes)
            return [leaf] * len(sizes)

        return [list(leaves) for leaves in zip(*map(pieces, self.leaves), strict=True)]

    @torch.no_grad()
    def _probe(self, rows: int) -> list[Any]:
        """The outputs for ``rows`` rows of full size, whose shapes tell the axes apart."""

        def taken(leaf: Any) -> Any:
            x, axis = (
                (leaf.tensor, leaf.frames.batch_dim) if isinstance(leaf, Padded) else (leaf, 0)
            )
            if not (isinstance(x, Tensor) and x.dim() and x.size(axis) == len(self.frames)):
                return x
            return torch.cat([x.narrow(axis, self.groups[0][0], 1)] * rows, axis)

        return tree_flatten(self._attempt([taken(leaf) for leaf in self.leaves]))[0]

    def _call(self, leaves: list[Any], size: int = 0) -> Any:
        if size:
            leaves = [
                extend(leaf, like.frames.dim, size) if isinstance(like, Padded) else leaf
                for leaf, like in zip(leaves, self.leaves, strict=True)
            ]
        args, kwargs = tree_unflatten(leaves, self.spec)
        return self.function(*args, **kwargs)

    def _attempt(self, leaves: list[Any]) -> Any:
        try:
            return self._call(leaves)
        except (RuntimeError, ValueError) as error:
            if not is_too_short(error):
                raise
            first = next(i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Padded))
            count = enough = leaves[first].size(self.frames.dim)
            while not self._runs(leaves, enough := 2 * enough + 1):
                if enough > MAX_EXTENDED:
                    raise
        self.extended = first_true(lambda size: self._runs(leaves, size), enough, count)
        output, spec = tree_flatten(self._call(leaves, self.extended))
        dim = self.frames.dim
        for i, y in enumerate(output):  # What keeps its input's length gives the zeros back.
            if isinstance(y, Tensor) and y.dim() > dim and y.size(dim) == self.extended:
                output[i] = y.narrow(dim, 0, count)
        return tree_unflatten(output, spec)

    @torch.no_grad()
    def _runs(self, leaves: list[Any], size: int) -> bool:
        try:
            self._call(leaves, size)
        except (RuntimeError, ValueError) as error:
            if not is_too_short(error):
                raise
            return False
        return True

    def _join(
        self, parts: list[Tensor], shapes: list[torch.Size], counts: list[int], batch_dim: int
    ) -> tuple[Tensor, Frames]:
        """One output's parts as a batch. Time is the axis whose size differs between them."""
        sizes = list(zip(*shapes, strict=True))
        moving = [a for a, seen in enumerate(sizes) if a != batch_dim and len(set(seen)) > 1]
        shape = [self.size if list(seen) == counts else max(seen) for seen in sizes]
        if not moving:
            shape = list(shapes[0])

        def grown(part: Tensor) -> Tensor:
            for axis in moving:
                part = extend(part, axis, shape[axis])
            return part

        order = [row for group in self.groups for row in group]
        places = dict(zip(order, range(len(order)), strict=True))
        parts = [grown(part) for part in parts]
        if len(order) < len(self.frames):  # Empty rows were not run, and get zeros.
            parts.append(torch.zeros_like(parts[0].narrow(batch_dim, 0, 1)))
        index = [places.get(row, len(order)) for row in range(len(self.frames))]
        y = torch.cat(parts, batch_dim)
        y = y.index_select(batch_dim, torch.tensor(index, device="cpu").to(y.device))
        if not moving:
            return y, _whole(y, self.frames.along(self.frames.dim, batch_dim))
        dim = self.frames.dim if self.frames.dim in moving else moving[0]
        own = {row: n for group, n in zip(self.groups, sizes[dim], strict=False) for row in group}
        found = [own.get(row, 0) for row in range(len(self.frames))]
        if found == self.frames.tolist():  # The same object keeps its masks.
            return y, self.frames.along(dim, batch_dim)
        return y, Frames(torch.tensor(found, device="cpu"), dim, batch_dim)


def first_tensor(output: Any) -> Tensor | None:
    """The tensor that stands for a module's output."""
    if isinstance(output, Tensor):
        return output
    return next((leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor)), None)


def _whole(output: Any, before: Frames) -> Frames:
    """The frames of an output that has no padding."""
    y = first_tensor(output)
    if y is None or y.dim() == 0:
        return before
    dim = min(before.dim, y.dim() - 1)
    return Frames(torch.full((len(before),), y.size(dim), device="cpu"), dim)


def _batch_axes(shapes: list[torch.Size], rows: list[int]) -> list[int]:
    if len({len(shape) for shape in shapes}) > 1:
        return []
    return [axis for axis, seen in enumerate(zip(*shapes, strict=True)) if list(seen) == rows]

"""A call's arguments, and what they would be for one row alone.

A ragged tensor knows its rows. For a plain argument, a size that matches the batch or the padded
time is only a possibility, since sizes coincide. Each possibility is a ``Slicing``, and the audit
finds the one under which a row alone runs and agrees with the batch.
"""

from collections.abc import Hashable, Iterator
from enum import Enum
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import hashable, tree_flatten, tree_leaves, tree_unflatten
from robust_sb.core.lengths import counts_in_mask
from robust_sb.core.padding import extend
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import Scope
from robust_sb.ragged.relative import are_own
from robust_sb.ragged.sizes import for_rows
from robust_sb.ragged.tensor import holds_ragged, layout_of, mark, plain
from robust_sb.swap.given import Args, Call, Kwargs

MAX_CHOICES = 12


class Slicing(NamedTuple):
    """How to slice one row out of a plain argument: its batch dimension and its time dimensions."""

    batch_dim: int | None = None
    time_dims: tuple[int, ...] = ()


Slicings = tuple[Slicing, ...]  # One for each leaf of the arguments.


def leading_layout(value: object) -> Layout:
    """The main layout among the ragged tensors in ``value``: one with padding, if any."""
    layouts = filter(None, map(layout_of, tree_leaves(value)))
    return min(
        layouts, key=lambda own: (not own.is_padded, not own.loss, not own.axes, not own.rows)
    )


class Arguments:
    """The arguments of one call. Without a ``layout``, one of them must be a ragged tensor."""

    def __init__(self, args: Args, kwargs: Kwargs, layout: Layout | None = None) -> None:
        self.layout = layout or leading_layout((args, kwargs))
        self.leaves, self.spec = tree_flatten((args, kwargs), is_leaf=_is_leaf)
        self._rows: dict[tuple[int, bool], list[Tensor]] = {}

    def __len__(self) -> int:
        return len(self.layout.rows)

    @cached_property
    def counts(self) -> list[int]:
        """Each row's frames in the leading tensor."""
        padded = [axis for axis in self.layout.times if axis.is_padded] or self.layout.times
        return padded[0].counts if padded else [1] * len(self)

    @cached_property
    def padded_lengths(self) -> list[int]:
        """The different ``counts`` of the rows that have both frames and padding."""
        return sorted({count for count in self.counts if 0 < count < self.size})

    @cached_property
    def times(self) -> list[Axis]:
        """The ragged axes of all arguments that hold these rows."""
        layouts = (layout_of(leaf) for leaf in self.leaves)
        return [t for own in layouts if own and own.rows == self.layout.rows for t in own.times]

    @cached_property
    def form(self) -> Hashable:
        """A key for the call's branches: its arguments' types and ranks, and its flags."""

        def of(leaf: object) -> Any:
            if isinstance(leaf, Tensor):
                layout = layout_of(leaf)
                return Tensor.dim(leaf), layout and tuple(axis.dim for axis in layout.times)
            return leaf if isinstance(leaf, bool | Enum) else type(leaf)

        return hashable(self.spec), *map(of, self.leaves)

    @cached_property
    def size(self) -> int:
        """The padded size of the leading tensor."""
        return next((t.size for t in self.layout.times if t.counts is self.counts), 1)

    @cached_property
    def slicings(self) -> tuple[tuple[Slicing, ...], ...]:
        """For each leaf, the ways to slice a row out of it, the likeliest first."""
        return tuple(self._slicings_of(leaf) for leaf in self.leaves)

    def choices(self) -> Iterator[Slicings]:
        """Combinations of ``slicings``, starting with the nearest to the likeliest."""
        places = islice(product(*(range(len(slicings)) for slicings in self.slicings)), 4096)
        for picks in sorted(places, key=lambda picks: sum(map(bool, picks)))[:MAX_CHOICES]:
            yield tuple(slicings[pick] for slicings, pick in zip(self.slicings, picks, strict=True))

    def batch(
        self, scope: Scope | None = None, junk: bool | None = None, only_row: int | None = None
    ) -> Call:
        """The arguments for the whole batch, whose ragged tensors go into ``scope``.

        Their padding is junk or zeros, unless ``junk`` is None. With ``only_row``, so are the
        other rows.
        """

        def changed(leaf: Any) -> Any:
            if (layout := layout_of(leaf)) is None or (scope is None and junk is None):
                return leaf
            x: Any = plain(leaf)
            if junk and layout.times:
                x = _with_junk(x, layout, layout.padding(x))
            elif junk is not None:
                x = layout.fill(x)
            if only_row is not None and layout.batch and len(layout.rows) == len(self):
                x = _with_junk(x, layout, (layout.batch.places(x) != only_row).to(x.device))
            x = mark(x, layout.within(scope or layout.scope))
            x.own_mean = leaf.own_mean
            return x

        return tree_unflatten(list(map(changed, self.leaves)), self.spec)

    def row(self, row: int, choice: Slicings = (), size: int = 0, is_cut: bool = True) -> Call:
        """Plain copies of the arguments for one row, extended with zeros to at least ``size``.

        The default ``choice`` is the likeliest. A row that is not cut keeps its padding, as zeros.
        """
        pairs = zip(self.leaves, choice or next(self.choices()), strict=True)
        leaves = [self._alone(*p, row, size) if is_cut else self._uncut(*p, row) for p in pairs]
        return tree_unflatten(leaves, self.spec)

    def _slicings_of(self, leaf: object) -> tuple[Slicing, ...]:
        if isinstance(leaf, list):
            return (Slicing(0), Slicing()) if len(leaf) == len(self) else (Slicing(),)
        if not isinstance(leaf, Tensor) or self._knows_its_rows(leaf) or self._is_lengths(leaf):
            return (Slicing(),)
        shape, slicings = plain(leaf).shape, []
        for batch_dim in [*(dim for dim, n in enumerate(shape) if n == len(self)), None]:
            timed = tuple(d for d, n in enumerate(shape) if n == self.size and d != batch_dim)
            cuts = [(), timed, *((dim,) for dim in timed)]
            if batch_dim == 0 and counts_in_mask(plain(leaf)) == self.counts:
                cuts = [(len(shape) - 1,)] if shape[-1] == self.size else [timed]
            slicings += [Slicing(batch_dim, cut) for cut in dict.fromkeys(cuts)]
        return tuple(slicings)

    def _knows_its_rows(self, leaf: Tensor) -> bool:
        layout = layout_of(leaf)
        return bool(layout and layout.axes and len(layout.rows) == len(self))

    def _is_lengths(self, leaf: Tensor) -> bool:
        """Whether its values are these rows' relative lengths."""
        if layout_of(leaf) or plain(leaf).shape != (len(self),) or not leaf.is_floating_point():
            return False
        if are_own(leaf, self.layout):
            return True
        pairs = zip(leaf.tolist(), self.counts, strict=True)
        return all(abs(share - count / self.size) < 1e-6 for share, count in pairs)

    def _is_counts(self, leaf: Any) -> bool:
        """Whether its values are these rows' numbers of frames."""
        is_vector = isinstance(leaf, Tensor) and not self._is_lengths(leaf) and leaf.dim() == 1
        values = leaf.tolist() if is_vector else leaf if isinstance(leaf, list) else []
        return all(type(value) in (int, float) for value in values) and values == self.counts

    def _uncut(self, leaf: object, slicing: Slicing, row: int) -> Any:
        if not isinstance(leaf, Tensor):
            return self._alone(leaf, slicing, row, 0) if isinstance(leaf, list) else leaf
        layout, x = layout_of(leaf), plain(leaf)
        if layout and self._knows_its_rows(leaf):
            return layout.with_times(()).split(layout.fill(x))[row]
        dim = 0 if self._is_lengths(leaf) else slicing.batch_dim
        return x if dim is None else x.narrow(dim, row, 1)

    def _alone(self, leaf: object, slicing: Slicing, row: int, size: int) -> Any:
        if size and self._is_counts(leaf):  # The zeros are to count as the row's own.
            count = max(size, self.counts[row])
            return plain(leaf).new_full((1,), count) if isinstance(leaf, Tensor) else [count]
        if isinstance(leaf, list):
            return leaf if slicing.batch_dim is None else [leaf[row]]
        if not isinstance(leaf, Tensor):
            return for_rows(leaf, self.layout.rows)[row]
        if self._is_lengths(leaf):
            return plain(leaf).new_ones(1)
        x, dims = plain(leaf), slicing.time_dims
        if (layout := layout_of(leaf)) and self._knows_its_rows(leaf):
            if (key := (id(leaf), torch.is_grad_enabled())) not in self._rows:
                self._rows[key] = layout.split(x)
            x = self._rows[key][row]
            dims = tuple(axis.dim for axis in layout.times if axis.counts == self.counts)
        elif slicing == Slicing():
            return x
        elif slicing.batch_dim is not None:
            x = x.narrow(slicing.batch_dim, row, 1)
        for dim in slicing.time_dims:
            x = x.narrow(dim, 0, self.counts[row])
        is_mask = size and self.counts[row] and counts_in_mask(plain(leaf)) == self.counts
        for dim in dims if size else ():
            if is_mask and not layout_of(leaf):
                x = x.narrow(dim, 0, 1).repeat_interleave(max(size, x.size(dim)), dim)
            x = extend(x, dim, size)
        return x.clone(memory_format=torch.contiguous_format)


def _is_leaf(value: object) -> bool:
    return isinstance(value, list) and not holds_ragged(value)


def _with_junk(x: Tensor, layout: Layout, where: Tensor) -> Tensor:
    """``x`` with random values from its own range wherever ``where`` is True, mostly the two ends.

    Those win any maximum or minimum, and are valid for a logarithm or as a probability if ``x`` is.
    """
    if x.dtype == torch.bool or not x.numel():
        return layout.fill(x)
    if x.is_complex():
        return torch.where(where, layout.fill(x).abs().max(), x)
    own = x[~layout.padding(x).expand(x.shape)] if layout.times else x
    low, high = own.nan_to_num(0, 0, 0).aminmax() if own.numel() else (x.new_zeros(()),) * 2
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    span = high - low + ((low == 0) & (high == 0))
    junk = (low + span * (5 * draws - 2).clamp(0, 1).to(x.device)).to(x)
    return x.clone().copy_(torch.where(where, junk, x))  # Dropout draws in the order of memory.

"""A call's arguments, and what they would be for one row alone.

A ragged tensor knows its rows. For a plain argument, a size that matches the batch or the padded
time is only a possibility, since sizes coincide. Each possibility is a ``Choice``, and the audit
finds the one under which a row alone runs and agrees with the batch.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.compat.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.ragged.given import counts_in_mask
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import UNOWNED, Scope
from robust_sb.ragged.relative import are_own
from robust_sb.ragged.selection import counts_of, fields_of, select, select_rows
from robust_sb.ragged.signatures import Call
from robust_sb.ragged.sizes import for_rows
from robust_sb.ragged.tensor import Ragged, holds_ragged, layout_of, mark, plain

MAX_CHOICES = 12


class Way(NamedTuple):
    """How a plain argument is dealt out: the dimension of its rows, and those that are cut."""

    batch_dim: int | None = None
    time_dims: tuple[int, ...] = ()


Choice = tuple[Way, ...]  # One for each leaf of the arguments.


def leading_layout(value: Any) -> Layout:
    """The layout that speaks for all the ragged tensors in ``value``: one with padding, if any."""
    layouts = filter(None, map(layout_of, tree_leaves(value)))
    return min(
        layouts, key=lambda own: (not own.is_padded, not own.loss, not own.axes, not own.rows)
    )


class Arguments:
    """The arguments of one call. Without a ``layout``, one of them must be a ragged tensor."""

    def __init__(self, args: Any, kwargs: Any, layout: Layout | None = None) -> None:
        self.layout = layout or leading_layout((args, kwargs))
        self.leaves, self.spec = tree_flatten((args, kwargs), is_leaf=_is_leaf)
        self._rows: dict[tuple[int, bool], list[Tensor]] = {}

    @staticmethod
    def of_a_brain(args: Any, kwargs: Any, must_be_padded: bool = True) -> "Arguments | None":
        """The arguments of a Brain's step, or None unless they hold a batch of several rows."""
        for leaf in tree_leaves((args, kwargs), is_leaf=_is_leaf):
            fields = fields_of(leaf).values() if isinstance(leaf, PaddedBatch) else [plain(leaf)]
            for field in fields:
                if isinstance(field, PaddedData) and field.data.dim() > 1:
                    frames = Frames(counts_of(field).cpu())
                    layout = Layout.of(field.data, frames, Scope(UNOWNED))
                    if layout.batch and (layout.is_padded or not must_be_padded):
                        return Arguments(args, kwargs, layout)
        return None

    def __len__(self) -> int:
        return len(self.layout.rows)

    @cached_property
    def counts(self) -> list[int]:
        """Each row's frames in the leading tensor."""
        padded = [axis for axis in self.layout.times if axis.is_padded] or self.layout.times
        return padded[0].counts if padded else [1] * len(self)

    @cached_property
    def size(self) -> int:
        """The padded size of the leading tensor."""
        return next((t.size for t in self.layout.times if t.counts is self.counts), 1)

    @cached_property
    def ways(self) -> tuple[tuple[Way, ...], ...]:
        """For each leaf, the ways in which it may be dealt out, the likeliest first."""
        return tuple(self._ways_of(leaf) for leaf in self.leaves)

    def choices(self) -> Iterator[Choice]:
        """The likeliest combinations of those ways, starting with the fewest departures."""
        places = islice(product(*(range(len(ways)) for ways in self.ways)), 4096)
        for picks in sorted(places, key=lambda picks: sum(map(bool, picks)))[:MAX_CHOICES]:
            yield tuple(ways[pick] for ways, pick in zip(self.ways, picks, strict=True))

    def batch(self, scope: Scope | None = None) -> Call:
        """The arguments for the whole batch, whose ragged tensors go into ``scope``."""
        return tree_unflatten([_within(leaf, scope) for leaf in self.leaves], self.spec)

    def copy(self, scope: Scope | None = None, spoil: bool = False) -> Call:
        """``batch``, which a function may edit in place. With ``spoil``, its padding is junk."""
        leaves = [_within(_copy(leaf, spoil), scope) for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)

    def row(self, row: int, choice: Choice, size: int = 0) -> Call:
        """Plain copies of the arguments for one row, extended with zeros to at least ``size``."""
        pairs = zip(self.leaves, choice, strict=True)
        return tree_unflatten([self._alone(*pair, row, size) for pair in pairs], self.spec)

    def _ways_of(self, leaf: Any) -> tuple[Way, ...]:
        if isinstance(leaf, list):
            return (Way(0), Way()) if len(leaf) == len(self) else (Way(),)
        if not isinstance(leaf, Tensor) or self._knows_its_rows(leaf) or self._is_lengths(leaf):
            return (Way(),)
        shape, ways = plain(leaf).shape, []
        for batch_dim in [*(dim for dim, n in enumerate(shape) if n == len(self)), None]:
            timed = tuple(d for d, n in enumerate(shape) if n == self.size and d != batch_dim)
            cuts = [(), timed, *((dim,) for dim in timed)]
            if batch_dim == 0 and counts_in_mask(plain(leaf)) == self.counts:
                cuts = [(len(shape) - 1,)] if shape[-1] == self.size else [timed]
            ways += [Way(batch_dim, cut) for cut in dict.fromkeys(cuts)]
        return tuple(ways)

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

    def _alone(self, leaf: Any, way: Way, row: int, size: int) -> Any:
        if isinstance(leaf, PaddedBatch):
            return select_rows(leaf, [row])
        if isinstance(leaf, PaddedData):
            return select(plain(leaf), [row])
        if isinstance(leaf, list):
            return leaf if way.batch_dim is None else [leaf[row]]
        if not isinstance(leaf, Tensor):
            return for_rows(leaf, self.layout.rows)[row]
        if self._is_lengths(leaf):
            return plain(leaf).new_ones(1)
        x, dims = plain(leaf), way.time_dims
        if (layout := layout_of(leaf)) and self._knows_its_rows(leaf):
            if (key := (id(leaf), torch.is_grad_enabled())) not in self._rows:
                self._rows[key] = layout.split(x)
            x = self._rows[key][row]
            dims = tuple(axis.dim for axis in layout.times if axis.counts == self.counts)
        elif way == Way():
            return x
        elif way.batch_dim is not None:
            x = x.narrow(way.batch_dim, row, 1)
        for dim in way.time_dims:
            x = x.narrow(dim, 0, self.counts[row])
        is_mask = size and self.counts[row] and counts_in_mask(plain(leaf)) == self.counts
        for dim in dims if size else ():
            if is_mask and not layout_of(leaf):  # The zeros are to count as the row's own.
                x = x.narrow(dim, 0, 1).repeat_interleave(max(size, x.size(dim)), dim)
            x = extend(x, dim, size)
        return x.clone(memory_format=torch.contiguous_format)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, PaddedData) or (isinstance(value, list) and not holds_ragged(value))


def _within(leaf: Any, scope: Scope | None) -> Any:
    if isinstance(leaf, PaddedData):
        return PaddedData(*(_within(part, scope) for part in leaf))
    layout = layout_of(leaf)
    return mark(leaf, layout.within(scope)) if layout and scope else leaf


def _copy(leaf: Any, spoil: bool = False) -> Any:
    if isinstance(leaf, PaddedBatch):
        return select_rows(leaf, range(len(leaf)))
    if isinstance(leaf, PaddedData):
        return PaddedData(*map(_copy, leaf))
    if isinstance(leaf, Ragged):
        x = plain(leaf).detach().clone()
        return mark(leaf.row_layout.spoil(x) if spoil else x, leaf.row_layout, leaf.shares)
    if isinstance(leaf, Tensor) and not isinstance(leaf, torch.nn.Parameter):
        return leaf.detach().clone()
    return list(leaf) if isinstance(leaf, list) else leaf

"""The ragged tensor: a padded batch that knows its rows' lengths.

It is an ordinary tensor with another class and a ``Layout``, so autograd, in-place edits and
threads need nothing of us. ``dispatch`` runs each operator on it. Our own layers take it off.
"""

import importlib
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import (
    as_plain_tensors,
    edits_of,
    never_compiled,
    tree_leaves,
    tree_map,
)
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import UNOWNED, LostLengths, Notices, Scope


class OwnMean(NamedTuple):
    """What a mean over each row's own ``counts`` of ``size`` frames would be on stock."""

    on_stock: Callable[[], Tensor]
    counts: list[int]
    size: int


class Scratch:
    """What the views of one operator's result share. See ``Ragged.zero_padding``."""

    is_writable = True  # Until an operator keeps it whose gradient is not finite at 0.
    state: tuple[int | None, bool] | None = None  # Its edits and grad mode when it was last zeroed.

    def __init__(self, root: Tensor) -> None:
        self.root: Callable[[], Any] = weakref.ref(root)


class Ragged(Tensor):
    """A padded batch that knows its lengths. ``mark`` makes one, and ``plain`` takes the mark off.

    If ``row_index`` is set, this is not a batch but its relative lengths. That index holds each
    entry's place among the layout's rows.
    """

    row_layout: Layout
    row_index: Tensor | None = None
    own_mean: OwnMean | None = None
    # Inside an audited call: the result that this is or views whole, if its padding may be written.
    scratch: "Scratch | None" = None

    @staticmethod
    @never_compiled
    def run_operator(func: Any, args: Any, kwargs: Any) -> Any:
        """Loads ``dispatch`` and the rules at the first operator. It then replaces this method."""
        return importlib.import_module("robust_sb.ragged.dispatch").run_operator(func, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Ragged.run_operator(func, args, kwargs or {})

    def zero_padding(self) -> bool:
        """Set the padding to 0 in place, and that of the gradient too. Returns whether it could.

        A copy would be kept for the backward pass, beside the original that stock keeps.
        """
        scratch, layout = self.scratch, self.row_layout
        if not (scratch and scratch.is_writable and layout.scope.is_audited):
            return False
        root = scratch.root()
        root = self if root is None else root
        if scratch.state != (edits_of(root), torch.is_grad_enabled()):
            own = root.row_layout
            tails = own.tails(root)
            tails.set_to(root, 0) if tails else root.data.masked_fill_(own.padding(root), 0)
            own.drop_gradient(root)
            is_known = not root.is_inference() and root is scratch.root()
            scratch.state = (edits_of(root), torch.is_grad_enabled()) if is_known else None
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Lengths that the user has put on are stored too, and so leave a loader's worker."""
        layout, x = layout_of(self), plain(self)
        if not (layout and layout.scope.is_from_carry and (layout.is_padded or layout.loss)):
            return x.__reduce_ex__(protocol)
        axes = [(*axis[:3], axis.counts if axis.frames else None) for axis in layout.axes]
        loss, scope = layout.loss and layout.loss[:2], layout.scope
        x = x.detach().requires_grad_(x.requires_grad)
        return with_layout, (x, layout.rows, axes, loss, scope.lengths, scope.notices.strict)

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = plain(self).detach().clone().requires_grad_(self.requires_grad)
        return mark_in_place(twin, self.row_layout, self.row_index)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)


def with_layout(x: Tensor, rows: Any, axes: Any, loss: Any, lengths: Any, strict: bool) -> Tensor:
    """A ragged tensor from its pickle. Stored files name this function and its arguments."""
    batch = next((Axis(*axis) for axis in axes if axis[3] is None), None)
    times = [Axis.ragged(d, n, own)._replace(step=step) for d, n, step, own in axes if own]
    scope = Scope(Notices(strict=True) if strict else UNOWNED, lengths)
    return mark_in_place(
        x,
        Layout(scope, tuple(rows), batch, (*times,), loss and LostLengths(loss[0], loss[1], False)),
    )


def mark_in_place(x: Any, layout: Layout, row_index: Tensor | None = None) -> Tensor:
    """Make ``x`` itself ragged. It must be a new tensor, or one that is being changed in place."""
    if not isinstance(x, Ragged):
        x.__class__ = _ragged_class(x.__class__)
    elif x.scratch and x.row_layout is not layout:  # Its views have the padding that it had.
        x.scratch.is_writable = False
    x.row_layout, x.row_index = layout, row_index
    return x


def mark(x: Tensor, layout: Layout | None, row_index: Tensor | None = None) -> Tensor:
    """A view of ``x`` that has ``layout``."""
    if layout is None or x.layout != torch.strided:
        return x
    with as_plain_tensors():
        return mark_in_place(x.view_as(x), layout, row_index)


def mark_input(x: Tensor, layout: Layout) -> Tensor:
    """``mark`` for a tensor that comes from plain code, which gets no gradient from the padding."""
    with as_plain_tensors():
        layout.drop_gradient(x := mark(x, layout))
    return x


def layout_of(value: object) -> Layout | None:
    """The layout of a ragged batch. None for anything else, also for relative lengths."""
    return value.row_layout if isinstance(value, Ragged) and value.row_index is None else None


def plain(value: object) -> Any:
    """``value`` with a plain view in place of each ragged tensor in it."""
    if isinstance(value, Ragged):
        with as_plain_tensors():
            return value.view_as(value)
    if not isinstance(value, Tensor) and any(isinstance(v, Ragged) for v in tree_leaves(value)):
        return tree_map(lambda leaf: plain(leaf) if isinstance(leaf, Ragged) else leaf, value)
    return value


def holds_ragged(value: object) -> bool:
    """Whether there is a ragged batch in nested tuples, lists and dicts. Dynamo can trace this."""
    if isinstance(value, Tensor):
        return isinstance(value, Ragged) and value.row_index is None
    if isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if holds_ragged(item):
                return True
    return False


@cache
def _ragged_class(kind: type) -> type:
    """The ragged subclass of ``kind``. Another backend's tensor must keep its own class too."""
    return Ragged if kind is Tensor else type(Ragged.__name__, (Ragged, kind), {})


torch.serialization.add_safe_globals([with_layout])

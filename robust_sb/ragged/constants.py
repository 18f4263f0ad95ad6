"""Plain tensors that stand for one row's frames: masks, and what is made of a padded size.

A window that is expanded to ``x.size(1)`` has no axis for the rows, so it cannot be ragged. Here it
keeps stock's value, and remembers how to make each row's own. Those take its place where it meets a
ragged tensor. This costs time on every operator, so only a module that needs it runs this way.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_sb.compat.torch_internals import as_plain_tensors, tree_leaves
from robust_sb.core.context import setting
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import counts_in_mask
from robust_sb.ragged.joining import NotByRowError, joined_along
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import RULES, Operation, rule_for
from robust_sb.ragged.sizes import PaddedSize, for_rows
from robust_sb.ragged.tensor import Ragged, layout_of, mark, plain

CONSTANTS: "ContextVar[Constants | None]" = ContextVar("constants", default=None)

_SUBSAMPLING = frozenset(["getitem", "max_pool1d", "avg_pool1d", "interpolate"])


def with_own_constants(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` so that each row of its ragged arguments gets its own constants."""
    layouts = filter(None, map(layout_of, tree_leaves((args, kwargs))))
    if (layout := next((own for own in layouts if own.is_padded), None)) is None:
        return function(*args, **kwargs)
    with Constants(layout) as constants, setting(CONSTANTS, constants):
        return function(*args, **kwargs)


class Constants(TorchFunctionMode):
    """Watches the operators of one call, whose input has this ``layout``."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        # By its id, each constant and a function that makes it for every row.
        self.made: dict[int, tuple[Tensor, Callable[[], list[Any]], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Operation(func, args, kwargs or {})
        if CONSTANTS.get() is not self:  # A module inside is being audited, or runs by itself.
            return op.run()
        is_known = any(id(x) in self.made for x in op.tensors)
        if any(isinstance(x, Ragged) for x in op.tensors):
            if is_known and op.ragged and rule_for(op.name) in (RULES["add"], RULES["cat"]):
                op = op.changed(partial(self._spread, op))
            return op.run()
        if op.name in _SUBSAMPLING and (mask := self._subsampled(op)) is not None:
            return mask
        y = op.run()
        is_sized = any(size.is_padded for size in op.sizes)
        if id(args[0]) in self.made if op.is_in_place else is_known or is_sized:
            earlier = {id(x): self.made[id(x)] for x in op.tensors if id(x) in self.made}
            rows = cache(partial(_for_each_row, op, earlier, self.layout.rows))
            for number, x in enumerate([args[0]] if op.is_in_place else tree_leaves(y)):
                if isinstance(x, Tensor) and (op.is_in_place or all(x is not a for a in args)):
                    self.made[id(x)] = x, rows, number
        return y

    def _spread(self, op: Operation, x: Any) -> Any:
        """A constant among the arguments of ``op``, as a ragged tensor that holds each row's."""
        layout, lead = op.layout, plain(op.ragged[0])
        if id(x) not in self.made or layout.rows != self.layout.rows or not layout.batch:
            return x
        if not layout.batch.fills_its_dim(lead) or (op.is_in_place and x is op.args[0]):
            return x
        _, rows, number = self.made[id(x)]
        extra, size = max(lead.dim() - x.dim(), 0), layout.batch.size
        dim, stock = layout.batch.dim + max(x.dim() - lead.dim(), 0), x[(None,) * extra]
        parts = [outputs[number][(None,) * extra] for outputs in rows()]
        if any(part.dim() != stock.dim() or part.size(dim) not in (1, size) for part in parts):
            return x
        parts = [part.narrow(dim, row % part.size(dim), 1) for row, part in enumerate(parts)]
        try:
            with as_plain_tensors():
                y: Any = joined_along(parts, layout, Axis(dim, size), stock.shape)
                own = y.row_layout
                return mark(torch.where(own.padding(y), stock, y), own) if own.times else y
        except NotByRowError:
            return x

    def _subsampled(self, op: Operation) -> Tensor | None:
        """The result, if ``op`` cuts a padding mask. It is right for rows of any length."""
        mask, rows = op.args[0], self.layout.rows
        if len(op.tensors) > 1 or mask.dim() < 2 or len(mask) != len(rows):
            return None
        dim = max(range(1, mask.dim()), key=mask.size)
        if not (counts := counts_in_mask(mask)) or min(counts) == mask.size(dim):
            return None
        frames = Frames(torch.tensor(counts, device="cpu"), dim)
        ragged = mark(mask, Layout.of(mask, frames, self.layout.scope, rows))
        y = op.run(lambda x: ragged if x is mask else x)
        if not ((layout := layout_of(y)) and layout.times):
            return plain(y)
        filled = layout.fill(plain(y), mask[counts.index(min(counts))].flatten()[-1])
        return plain(y) if filled.equal(plain(y)) else filled  # A view stays a view.


def _for_each_row(op: Operation, earlier: Any, rows: tuple[int, ...]) -> list[list[Any]]:
    """The tensors that ``op`` gives with each row's own sizes and ``earlier`` constants."""

    def alone(row: int, value: object) -> Any:
        if isinstance(value, PaddedSize):
            return for_rows(value, rows)[row]
        if id(value) not in earlier:
            return value
        _, made, number = earlier[id(value)]
        x = made()[row][number]
        return x.clone() if op.is_in_place and value is op.args[0] else x

    calls = [op.changed(partial(alone, row)) for row in range(len(rows))]
    results = [call.run() for call in calls]
    return [[c.args[0]] for c in calls] if op.is_in_place else list(map(tree_leaves, results))

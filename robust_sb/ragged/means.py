"""Which divisor a mean over padded frames has.

It is each row's own count, with two exceptions. A loss keeps stock's divisor, and so its scale.
And where the code goes on to correct a mean for the padding, as in ``(x * mask).mean(1) / lens``,
it gets stock's mean back, or the padding would be discounted twice.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.lengths import on_host
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import Operation
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import OwnMean, layout_of, mark, mark_in_place, plain


class Phase(Enum):
    """The part of a Brain that is running."""

    STEP = "any other part of a step"
    OBJECTIVES = "compute_objectives"


PHASE: ContextVar[Phase | None] = ContextVar("phase", default=None)

_SCALING = {"mul": 1, "rmul": 1, "multiply": 1, "div": -1, "truediv": -1, "divide": -1}
# A correction may come after any of these.
_LINEAR = {
    *_SCALING,
    *"add sub neg sum mean cat stack getitem view reshape flatten squeeze unsqueeze".split(),  # noqa: SIM905
    *"transpose permute to float type_as contiguous clone".split(),  # noqa: SIM905
}


def is_a_loss(layout: Layout, x: Tensor, dims: Sequence[int]) -> bool:
    """Whether this mean is in ``compute_objectives``, or makes one number of a Brain's batch."""
    phase = PHASE.get()
    if phase == Phase.OBJECTIVES and not layout.scope.is_audited:
        return True
    return phase is not None and layout.batch is not None and len(dims) == x.dim()


def with_stock_mean(y: Any, layout: Layout, axis: Axis, on_stock: Callable[[], Tensor]) -> Any:
    """Note on ``y``, a mean over ``axis``, how to get stock's."""
    y = y if layout_of(y) else mark_in_place(y, Layout(layout.scope))
    y.own_mean = OwnMean(on_stock, axis.counts, axis.size)
    return y


def run_on_means(op: Operation, run: Callable[[Operation], Any]) -> Any:
    """``run(op)``, for an operator that has such a mean among its arguments."""
    means = [x for x in op.ragged if x.own_mean]
    x, mean = means[0], means[0].own_mean
    stock = {id(each): each.own_mean.on_stock for each in means}
    if op.is_in_place and op.args[0] is x:
        x.own_mean = None
    if op.name in _SCALING and len(op.args) == 2:
        is_first = op.args[0] is x
        power = _SCALING[op.name]
        if (is_first or power == 1) and _corrects(x, mean, op.args[int(is_first)], power):
            y = mark(mean.on_stock(), x.row_layout)
            y = x.copy_(y) if op.is_in_place and is_first else y
            op = op.changed(
                lambda a: y if a is x else int(a) if isinstance(a, PaddedSize) else plain(a)
            )
            return run(op)
    y = run(op)
    is_kept = op.name in _LINEAR and not op.is_in_place and len(means) == len(op.ragged)
    if is_kept and isinstance(y, Tensor) and y is not x:
        y = y if layout_of(y) else mark_in_place(y, Layout(x.row_layout.scope))
        y.own_mean = mean._replace(  # type: ignore[attr-defined]
            on_stock=lambda: op.run(lambda a: stock[id(a)]() if id(a) in stock else a)
        )
    return y


def _corrects(x: Any, mean: OwnMean, factor: Any, power: int) -> bool:
    """Whether ``x * factor ** power`` multiplies by the padded size, or divides by the lengths."""
    if isinstance(factor, PaddedSize):
        return power == 1
    if not isinstance(factor, Tensor) or layout_of(factor) or not factor.numel():
        return False
    if getattr(factor, "row_index", None) is not None:
        return power == -1
    counts = torch.tensor(mean.counts, dtype=torch.float64, device="cpu")
    is_of_all = factor.numel() == 1 and not x.row_layout.batch
    if factor.requires_grad or not (is_of_all or factor.shape[:1] == counts.shape):
        return False
    divisors = on_host(factor.reshape(1 if is_of_all else len(counts), -1)[:, 0]).double() ** -power
    own = counts.mean() if is_of_all else counts
    # The lengths may be relative or in frames. Those of an earlier stage are up to a frame off.
    in_frames = divisors * mean.size, divisors * len(divisors) / len(counts)
    return any((each - own).abs().max() <= 1.001 for each in in_frames)

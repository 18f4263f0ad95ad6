"""Operators that work along a dimension, and losses. They see each row's own frames only."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.lengths import upload
from robust_sb.ragged import means
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.means import is_a_loss
from robust_sb.ragged.operation import (
    Operation,
    broadcast_shape,
    dims_of,
    only_time,
    require,
    rule,
    without,
)
from robust_sb.ragged.rules.pointwise import aligned, pointwise
from robust_sb.ragged.tensor import Ragged, layout_of

# The value that leaves each reduction as it is.
_NEUTRAL = (
    dict.fromkeys(["sum", "nansum", "any", "count_nonzero"], 0)
    | dict.fromkeys(["prod", "all", "is_all_true"], 1)
    | dict.fromkeys(["max", "amax", "argmax", "logsumexp"], -math.inf)
    | dict.fromkeys(["min", "amin", "argmin"], math.inf)
)
# Operators with no rule over time: the place of ``dim`` among the arguments, and its default.
_ALONG = (
    dict.fromkeys(["median", "nanmedian", "nanmean", "aminmax"], (1, None))
    | dict.fromkeys(["sort", "argsort", "mode", "glu"], (1, -1))
    | dict.fromkeys(["topk", "kthvalue", "diff"], (2, -1))
    | dict.fromkeys(["fft_fft", "fft_ifft", "fft_rfft", "fft_irfft"], (2, -1))
    | {"quantile": (2, None), "normalize": (2, 1), "cosine_similarity": (2, 1)}
    | {"gumbel_softmax": (4, -1)}
)


def reduced(op: Operation, y: Any, x: Tensor, dims: Sequence[int], layout: Layout) -> Any:
    """Mark what is left of ``x`` once ``dims`` are reduced. Without the rows it is plain."""
    if layout.batch and layout.batch.dim in dims:
        return y
    is_kept = (y if isinstance(y, Tensor) else y[0]).dim() == x.dim()
    gone = layout.moved(lambda dim: None if dim in dims else dim)
    return op.result(y, gone if is_kept else without(layout, dims))


def padded_axes_in(layout: Layout, dims: Sequence[int]) -> list[Axis]:
    """The padded axes that a reduction over ``dims`` would read. Across rows, that is all."""
    is_across = layout.batch is not None and layout.batch.dim in dims
    return [axis for axis in layout.times if (is_across or axis.dim in dims) and axis.is_padded]


def own_count(layout: Layout, x: Tensor, dims: Sequence[int], times: Sequence[Axis]) -> Tensor:
    """How many own entries a sum over ``dims`` adds up, and at least 1. It keeps ``x``'s rank."""

    def count() -> Tensor:
        own = ~layout.with_times(times).host_padding(x)
        others = math.prod(x.size(dim) // own.size(dim) for dim in dims)
        return upload((own.sum(list(dims), keepdim=True) * others).clamp(min=1).float(), x.device)

    key = "count", layout.batch, *((t[:3], *t.counts) for t in times), x.shape, *dims, x.device
    return times[0].frames.cached(key, count)  # type: ignore[union-attr]


def widened(x: Tensor) -> Tensor:
    """``x`` in float32 or wider, since sums and squares can overflow half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _neutral(value: float, x: Tensor) -> Any:
    if x.is_floating_point() or math.isfinite(value):
        return value
    if x.dtype == torch.bool:
        return value > 0
    return torch.iinfo(x.dtype).max if value > 0 else torch.iinfo(x.dtype).min


@rule(" ".join(_NEUTRAL))
def _reduce(op: Operation, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if len(op.tensors) > 1:  # The maximum of two tensors.
        return pointwise(op)
    layout, dims, value = op.layout, dims_of(dim, input), _NEUTRAL[op.name]
    times = padded_axes_in(layout, dims)
    has_index = "arg" in op.name or (op.name in ("max", "min") and dim is not None)
    if times and has_index:
        require(len(dims) == 1)  # An index counts from the row's start only on such an axis.
        only_time(layout, input, dims[0])
    if times and (math.isinf(value) or input.dtype == torch.bool) and op.name != "logsumexp":
        op.note_may_read_padding()  # Whether the padding is the extreme depends on the values.
    # An empty row takes its first entry, since an infinite result would spread.
    least = int(math.isinf(value) and not (layout.batch and layout.batch.dim in dims))
    if least and any(0 in axis.counts for axis in times):
        input = layout.fill(input)
    filled = layout.fill(input, _neutral(value, input), times, least)
    return reduced(op, op.run(lambda _: filled), input, dims, layout)


@rule("mean")
def _mean(op: Operation, input: Tensor, dim: Any = None, keepdim: bool = False, **how: Any) -> Any:
    layout, dims = op.layout, dims_of(dim, input)
    if not (times := padded_axes_in(layout, dims)):
        return reduced(op, op.run(), input, dims, layout)
    dtype = how.get("dtype") or input.dtype
    require(dtype.is_floating_point or dtype.is_complex)
    filled = layout.fill(input, 0, times)
    if means.is_a_loss(layout, input, dims):
        return reduced(op, op.run(lambda _: filled), input, dims, layout)
    total = filled.sum(dims, keepdim=True, dtype=torch.promote_types(dtype, torch.float32))
    size = math.prod(input.size(dim) for dim in dims)

    def divided(count: Any) -> Tensor:
        y = (total / count).to(dtype)
        return y if keepdim else y.squeeze(dims)

    y = reduced(op, divided(own_count(layout, input, dims, times)), input, dims, layout)
    return means.with_stock_mean(y, layout, times[0], partial(divided, size))


@rule("var std var_mean std_mean")
def _spread(
    op: Operation,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    layout, dims = op.layout, dims_of(dim, input)
    if not (times := padded_axes_in(layout, dims)):
        return reduced(op, op.run(), input, dims, layout)
    x, count = widened(input), own_count(layout, input, dims, times)
    mean = layout.fill(x, 0, times).sum(dims, keepdim=True) / count
    # A row of one frame gets 0, where it has NaN alone. The norm's gradient at 0 is finite too.
    divisor = (count - (int(unbiased) if correction is None else correction)).clamp(min=1)
    norm = torch.linalg.vector_norm(layout.fill(x - mean, 0, times), dim=dims, keepdim=True)
    y = norm.square() / divisor if op.name.startswith("var") else norm / divisor.to(norm).sqrt()
    if any(1 in axis.counts for axis in times):
        layout.scope.has_one_frame = True
        y = y.masked_fill(count == 1, 0)  # So is the gradient of a root that is taken next.
    y, mean = (part if keepdim else part.squeeze(dims) for part in (y, mean))
    y = y if input.is_complex() else y.to(input.dtype)
    y = (y, mean.to(input.dtype)) if op.name.endswith("mean") else y
    return reduced(op, y, input, dims, layout)


@rule("norm linalg_norm linalg_vector_norm")
def _norm(op: Operation, input: Tensor, p: Any = None, dim: Any = None, *_: Any, **how: Any) -> Any:
    layout, dims, p = op.layout, dims_of(dim, input), how.get("ord", p)
    if times := padded_axes_in(layout, dims):
        is_of_matrices = op.name == "linalg_norm" and len(dims) == 2
        require(p in (None, "fro") or (p >= 0 and not is_of_matrices))
    return reduced(op, op.run(lambda x: layout.fill(x, 0, times)), input, dims, layout)


@rule("softmax log_softmax softmin special_softmax special_log_softmax")
def _softmax(op: Operation, input: Tensor, dim: int, *_: Any, **__: Any) -> Any:
    layout, dims = op.layout, [dim % input.dim()]
    if not (times := padded_axes_in(layout, dims)):
        return op.result(op.run(), layout)
    lowest = math.inf if op.name == "softmin" else -math.inf
    if len(times) < len(layout.times) or any(0 in axis.counts for axis in times):
        input = layout.fill(input)  # A query in the padding may have had all its keys masked.
    y = op.run(lambda _: layout.fill(input, lowest, times, least=1))
    return op.result(layout.fill(y) if "log" in op.name else y, layout, is_shared=True)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def _scan(op: Operation, input: Tensor, dim: int, **_: Any) -> Any:
    dim %= input.dim()
    if not op.layout.on([dim]):
        return op.result(op.run(), op.layout)
    only_time(op.layout, input, dim)
    if op.is_in_place:
        return op.result(op.run(), op.layout, is_shared=True)
    return op.run_sharing(op.layout)


@rule(" ".join(_ALONG))
def _along(op: Operation, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    place, default = _ALONG[op.name]
    dim = kwargs.get("dim", args[place - 1] if len(args) >= place else default)
    require(op.name == "cosine_similarity" or len(op.tensors) == 1)
    shape = broadcast_shape(op.tensors)
    layout = op.merged(aligned(op.layout_of(x), x, shape) for x in op.tensors)
    dims = dims_of(dim, input.expand(shape))
    if dim is None and layout.is_padded and not kwargs.get("keepdim"):
        return op.run(lambda x: x[~layout.padding(x).expand(shape)])
    if op.name in _OVER_TIME and len(dims) == 1 and layout.on(dims):
        return _OVER_TIME[op.name](op, only_time(layout, input, dims[0]))
    require(not layout.on(dims))
    if len(op.tensors) > 1:
        return op.run_sharing(without(layout, dims), value=1)
    y = op.run()
    is_kept = (y if isinstance(y, Tensor) else y[0]).dim() == input.dim()
    return op.result(y, layout if is_kept else without(layout, dims))


def _ranked(op: Operation, axis: Axis) -> Any:
    """Sort with the padding last. NaN would sort after it, which only a CPU checks for."""
    x, layout = op.ragged[0], op.layout
    if op.name == "topk":
        given = op.named("input k dim largest", largest=True)
        require(given.k <= min(axis.counts))
        is_descending, after = given.largest, layout.swapped(axis, None)
    else:
        is_descending, after = op.named("input dim descending", descending=False).descending, layout
    require(x.is_floating_point() and (not x.is_cpu or layout.fill(x).isfinite().all()))
    op.note_may_read_padding()
    filled = layout.fill(x, -math.inf if is_descending else math.inf, [axis])
    if op.name == "topk" and x.is_cpu:  # Which of two equals it takes depends on the size.
        best = filled.topk(min(given.k + 1, axis.size), axis.dim, is_descending).values
        require(best.diff(dim=axis.dim).all())
    y = op.run(lambda _: filled)
    y = after.fill(y) if isinstance(y, Tensor) else type(y)([after.fill(part) for part in y])
    return op.result(y, after)


def _differences(op: Operation, axis: Axis) -> Any:
    op.note_may_read_padding()
    y, fewer = op.run(), op.named("input n", n=1).n
    after = axis.recounted(y.size(axis.dim), [max(count - fewer, 0) for count in axis.counts])
    return op.result(y, op.layout.swapped(axis, after), is_shared=True)


def _normalised(op: Operation, axis: Axis) -> Any:
    require(op.named("input p", p=2).p > 0)
    return op.run_sharing(op.layout, must_fill=True)


def _transformed(op: Operation, axis: Axis) -> Any:
    """An FFT over time with a given size. Without one, each row needs its own transform."""
    require(op.named("input n", n=None).n is not None)
    return op.run_sharing(op.layout.swapped(axis, None), must_fill=True)


_OVER_TIME = dict.fromkeys(["sort", "argsort", "topk"], _ranked)
_OVER_TIME |= dict.fromkeys(["fft_fft", "fft_rfft"], _transformed)
_OVER_TIME |= {"diff": _differences, "normalize": _normalised}


@rule("tril triu")
def _triangle(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    for axis in op.layout.on([input.dim() - 2, input.dim() - 1]):
        only_time(op.layout, input, axis.dim)
    return op.result(op.run(), op.layout)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss poisson_nll_loss")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _by_entry(op: Operation, input: Tensor, target: Tensor, reduction: str, **how: Any) -> Any:
    require(how.get("size_average") is None and how.get("reduce") is None)
    shape = broadcast_shape((input, target))
    layout = op.merged(aligned(op.layout_of(x), x, shape) for x in (input, target))
    if not layout.is_padded:
        return op.result(op.run(), layout)
    filled = (layout.fill(x.expand(shape), 0.5) for x in (input, target))
    y = op.result(op.function(*filled, reduction="none", **how), layout, is_shared=True)
    if reduction == "none":
        return y
    total = Ragged.run_operator(torch.mean if reduction == "mean" else torch.sum, (y,), {})
    return total / shape[0] if reduction == "batchmean" else total


@rule("nll_loss cross_entropy")
def _by_class(op: Operation, input: Tensor, target: Tensor, **how: Any) -> Any:
    scores = op.layout_of(input)
    require(not target.is_floating_point() and input.dim() > 1 and not scores.on([1]))
    layout = op.merged([without(scores, [1]), op.layout_of(target)])
    own = layout.fill(target, ignored := how["ignore_index"])
    y = op.function(scores.fill(input), own, **how)
    is_padded_mean = how["reduction"] == "mean" and own is not target
    if is_padded_mean and is_a_loss(layout, own, range(own.dim())):

        def count(labels: Tensor) -> Tensor:
            is_used = labels != ignored
            weight = how["weight"]
            return (is_used if weight is None else weight[labels * is_used] * is_used).sum()

        y = y * (count(own) / count(target))
    return op.result(y, layout)


@rule("ctc_loss rnnt_loss rnnt_loss_forward forced_align", takes_sizes=True)
def _with_its_own_lengths(op: Operation, *_: Any, **__: Any) -> Any:
    return op.run(lambda x: x.view_as(x) if layout_of(x) else x)

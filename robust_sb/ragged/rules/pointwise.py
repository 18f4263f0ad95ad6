"""Operators that treat each entry by itself. torch's tag finds most of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.compat.torch_internals import is_dynamo_at_work
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.operation import Operation, broadcast_shape, require, rule
from robust_sb.ragged.relative import COPIES
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import layout_of

_SUMS = ("add", "radd", "sub", "rsub", "subtract")


@rule("size shape")
def _size(op: Operation, x: Tensor, dim: int | None = None) -> Any:
    sizes: list[int] = list(x.shape)
    layout = op.layout
    for axis in () if is_dynamo_at_work() else layout.times:
        if len(layout.on([axis.dim])) == 1:
            size, folded = sizes[axis.dim], sizes[axis.dim] // max(axis.size, 1)
            counts = axis.counts if folded == 1 else [count * folded for count in axis.counts]
            sizes[axis.dim] = PaddedSize.of(size, counts, layout.rows, layout.scope)
    return torch.Size(sizes) if dim is None else sizes[dim]


@rule(f"{COPIES} type long int short bool byte char cfloat requires_grad", takes_sizes=True)
@rule("zeros_like ones_like full_like empty_like rand_like randn_like randint_like zero fill")
@rule("normal uniform bernoulli exponential real imag conj resolve_conj")
@rule("dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout")
def _like_the_first(op: Operation, input: Any, *_: Any, **__: Any) -> Any:
    y, layout = op.run(), layout_of(input)
    return y if layout is None else op.result(y, layout)


@rule("add radd sub rsub subtract mul rmul multiply div truediv rtruediv rdiv divide", True)
@rule("floordiv rfloordiv floor_divide mod rmod rpow invert and rand or ror xor rxor clip")
@rule("where masked_fill complex polar nan_to_num isclose isfinite isreal absolute negative")
@rule("relu relu6 leaky_relu rrelu gelu silu mish elu selu celu softplus softsign threshold")
@rule("hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink log_sigmoid logsigmoid")
@rule("greater less greater_equal less_equal not_equal arctan2 special_erf special_expit")
def pointwise(op: Operation, *_: Any, **__: Any) -> Any:
    """The arguments broadcast against each other."""
    if len(op.tensors) == 1:
        return op.result(op.run(), op.layout)
    require(op.name != "where" or len(op.args) + len(op.kwargs) > 1)
    shape = broadcast_shape(op.tensors)
    layouts = [aligned(op.layout_of(x), x, shape) for x in op.tensors]
    layout = op.merged(layouts)
    is_shared = torch.is_grad_enabled() and any(
        x.requires_grad and len(each.times) < len(layout.times)
        for x, each in zip(op.tensors, layouts, strict=True)
    )
    if not is_shared or op.name in _SUMS:
        return op.result(op.run(), layout, is_shared)
    if not op.is_in_place:
        return op.run_sharing(layout, value=int("mul" not in op.name))  # 1 is safe to divide by.
    target, own = op.args[0], op.layout_of(op.args[0])
    if own.is_padded:
        target.masked_fill_(own.padding(target), 1)
    y = op.run(lambda x: x.row_layout.fill(x, 1) if layout_of(x) and x is not target else x)
    return op.result(y, layout, is_shared=True)


def aligned(layout: Layout, x: Tensor, shape: Any) -> Layout:
    """The layout of ``x`` once it is broadcast to ``shape``."""
    extra = len(shape) - x.dim()
    times = [axis for axis in layout.times if x.size(axis.dim) == shape[axis.dim + extra]]
    return (layout if len(times) == len(layout.times) else layout.with_times(times)).shifted(extra)


@rule("copy")
def _copy(op: Operation, target: Tensor, source: Tensor, *_: Any, **__: Any) -> Any:
    layout = aligned(op.layout_of(source), source, target.shape)
    return op.result(op.run(), layout if layout.times else op.layout_of(target))


@rule("broadcast_tensors")
def _broadcast(op: Operation, *tensors: Tensor) -> Any:
    results = op.run()
    layouts = [aligned(op.layout_of(x), x, results[0].shape) for x in tensors]
    return op.result(results, op.merged(layouts))


@rule("prelu")
def _prelu(op: Operation, input: Tensor, weight: Tensor) -> Any:
    require(layout_of(input) and (weight.numel() == 1 or not op.layout.on([1])))
    return op.run_sharing(op.layout)


@rule("embedding one_hot")
def _look_up(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    require(op.function in (F.embedding, F.one_hot) and len(op.ragged) == 1 and layout_of(input))
    return op.run_sharing(op.layout, must_fill=True)

"""Batch, instance, group and layer norms, whose statistics come from the rows' own frames."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.core.lengths import upload
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.operation import Operation, require, rule
from robust_sb.ragged.rules.reductions import own_count, padded_axes_in, widened
from robust_sb.ragged.tensor import layout_of


def on_own_entries(function: Callable[[Tensor], Tensor], x: Tensor, layout: Layout) -> Tensor:
    """``function`` of ``[entries, channels, ...]``, which holds none of the padding of ``x``.

    A batch norm runs on that as it always does, so its running statistics and the exchange of
    ``SyncBatchNorm`` need no code of ours. The padding comes out as 0.
    """
    dims = sorted({0, *(axis.dim for axis in layout.axes)})
    require(1 not in dims)
    if (tails := layout.tails(x)) and not tails.batch_dim:
        return tails.apart(function(tails.end_to_end(x)), x.size(tails.dim))
    front = list(range(len(dims)))
    own = ~layout.host_padding(x).movedim(dims, front)
    x = x.movedim(dims, front)
    own = own.reshape(own.shape[: len(dims)]).expand(x.shape[: len(dims)])
    places = tuple(upload(index, x.device) for index in own.nonzero(as_tuple=True))
    y = function(x[places])
    return y.new_zeros(x.shape).index_put_(places, y).movedim(front, dims)


@rule("batch_norm")
def _batch_norm(op: Operation, input: Tensor, *_: Any, training: bool = False, **__: Any) -> Any:
    require(op.function is F.batch_norm and layout_of(input) and not op.layout.on([1]))
    if not (training and op.layout.is_padded):
        return op.run_sharing(op.layout)

    def norm(own: Tensor) -> Tensor:
        return op.run(lambda x: own if x is input else x)

    return op.result(on_own_entries(norm, input, op.layout), op.layout)


def _standardised(
    layout: Layout, x: Tensor, dims: Sequence[int], eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``x`` less its mean over ``dims``, the factor for unit variance, and the two sums."""
    x = widened(x)
    count = own_count(layout, x, dims, padded_axes_in(layout, dims)).to(x.dtype)
    total = layout.fill(x).sum(list(dims), keepdim=True)
    centred = layout.fill(torch.addcdiv(x, total, count, value=-1))
    squares = centred.square().sum(list(dims), keepdim=True)
    return centred, (squares / count + eps).rsqrt(), total, squares


def _scaled(centred: Tensor, factor: Tensor, given: Any, shape: Any) -> Tensor:
    weight, bias = given.weight, given.bias
    factor = factor if weight is None else factor * weight.view(shape)
    return centred * factor if bias is None else torch.addcmul(bias.view(shape), centred, factor)


@rule("group_norm")
def _group_norm(op: Operation, input: Tensor, num_groups: int, *_: Any, **__: Any) -> Any:
    given = op.named("input num_groups weight bias eps", weight=None, bias=None, eps=1e-5)
    layout, dims = op.layout_of(input), range(1, input.dim())
    require(not layout.on([1]) and not (layout.batch and layout.batch.dim))
    if not any(axis.is_padded for axis in layout.on(dims)):
        return op.run_sharing(layout)
    x = input.unflatten(1, (num_groups, -1))
    grouped = layout.moved(lambda dim: dim + (dim > 0))
    centred, factor, *_moments = _standardised(grouped, x, range(2, x.dim()), given.eps)
    y = _scaled(centred, factor, given, (num_groups, -1, *[1] * (input.dim() - 2)))
    return op.result(y.flatten(1, 2).to(input.dtype), layout, is_shared=True)


@rule("instance_norm")
def _instance_norm(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    given = op.named("input")  # torch passes all the others by name.
    layout, dims = op.layout_of(input), range(2, input.dim())
    require(op.function is F.instance_norm and not layout.on([1]))
    require(not (layout.batch and layout.batch.dim))
    if not (given.use_input_stats and layout.is_padded):
        return op.run_sharing(layout)
    require(all(axis.dim for axis in layout.times))
    centred, factor, total, squares = _standardised(layout, input, dims, given.eps)
    if given.running_mean is not None:
        count = own_count(layout, input, dims, padded_axes_in(layout, dims))
        moments = total / count, squares / (count - 1).clamp(min=1)
        for running, new in zip((given.running_mean, given.running_var), moments, strict=True):
            running.lerp_(new.detach().mean(0).flatten().to(running), given.momentum)
    y = _scaled(centred, factor, given, (-1, *[1] * len(dims)))
    return op.result(y.to(input.dtype), layout, is_shared=True)


@rule("layer_norm", takes_sizes=True)
@rule("rms_norm")
def _layer_norm(op: Operation, input: Tensor, normalized_shape: Any, *_: Any, **how: Any) -> Any:
    layout, dims = op.layout_of(input), range(input.dim() - len(normalized_shape), input.dim())
    if not padded_axes_in(layout, dims):
        return op.run_sharing(layout)
    require(op.function is F.layer_norm and how["weight"] is how["bias"] is None)
    centred, factor = _standardised(layout, input, dims, how["eps"])[:2]
    return op.result((centred * factor).to(input.dtype), layout, is_shared=True)

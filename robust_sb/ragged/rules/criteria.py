"""Losses. The padding adds nothing to a mean or a sum, and ``means`` says what the divisor is."""

from typing import Any

import torch
from torch import Tensor

from robust_sb.ragged.means import is_a_loss
from robust_sb.ragged.operation import Operation, broadcast_shape, require, rule, without
from robust_sb.ragged.rules.pointwise import aligned
from robust_sb.ragged.tensor import Ragged, layout_of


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
    if (
        how["reduction"] == "mean"
        and own is not target
        and is_a_loss(layout, own, range(own.dim()))
    ):

        def count(labels: Tensor) -> Tensor:
            is_used = labels != ignored
            weight = how["weight"]
            return (is_used if weight is None else weight[labels * is_used] * is_used).sum()

        y = y * (count(own) / count(target))
    return op.result(y, layout)


@rule("ctc_loss rnnt_loss rnnt_loss_forward forced_align", takes_sizes=True)
def _with_its_own_lengths(op: Operation, *_: Any, **__: Any) -> Any:
    return op.run(lambda x: x.view_as(x) if layout_of(x) else x)

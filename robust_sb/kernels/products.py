"""``F.linear`` by oneDNN, for a CPU on which torch's own matrix product runs at half speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.compat.torch_internals import onednn_linear
from robust_sb.kernels.channels_last import without_autocast
from robust_sb.kernels.selector import is_tuned_product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``, which it calls unless ``is_tuned_product``."""
    if not is_tuned_product(x, weight):
        return F.linear(x, weight, bias)
    return _product(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():
        return _Product.apply(x, weight, bias)
    if not weight.mT.is_contiguous():  # oneDNN reads it by rows or by columns.
        weight = weight.contiguous()
    return onednn_linear(x.contiguous(), weight, None if bias is None else bias.contiguous())


class _Product(torch.autograd.Function):
    """oneDNN's product. Its backward pass uses it too, so higher derivatives work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad, grad_weight = grad.contiguous(), None
        with without_autocast():
            if needs_weight:  # The first factor is copied to turn it, so that is the narrower one.
                is_narrower = grad.size(1) <= x.size(1)
                grad_weight = _product(grad.mT, x.mT) if is_narrower else _product(x.mT, grad.mT).mT
            grad_x = _product(grad, weight.mT) if needs_x else None
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None

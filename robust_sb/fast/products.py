"""Matrix products by oneDNN where torch's run at half speed, and a convolution as one product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.compat.torch_internals import onednn_linear
from robust_sb.core.frames import Frames
from robust_sb.core.padding import Geometry, source_frames
from robust_sb.fast.selector import is_tuned_product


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
        with torch.autocast("cpu", enabled=False):  # As in the forward pass.
            if needs_weight:  # The first factor is copied to turn it, so that is the narrower one.
                is_narrower = grad.size(1) <= x.size(1)
                grad_weight = _product(grad.mT, x.mT) if is_narrower else _product(x.mT, grad.mT).mT
            grad_x = _product(grad, weight.mT) if needs_x else None
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None


def convolve_windows(x: Tensor, conv: Any, frames: Frames, g: Geometry, fallback: str) -> Tensor:
    """torch's ``conv`` on ``[batch, time, channels]``, with zeros past each row's end.

    ``g`` must keep the number of frames.
    """
    rows, size, _ = x.shape
    weight, is_whole = conv.weight.mT.flatten(1), frames.are_all(size)
    if is_whole and g.window == 1:
        return linear(x, weight, conv.bias)
    own, step = frames.own_places(size, x.device), conv.dilation[0]

    def plan() -> list[Tensor]:
        index, keep = source_frames(frames.counts.clamp(max=size), size, g, fallback)
        index = index + size * torch.arange(rows, device=x.device).unsqueeze(1)
        index, keep = (t.unfold(1, g.window, 1)[..., ::step].flatten(0, 1) for t in (index, keep))
        return [index[own].flatten(), keep[own].flatten().logical_not().nonzero().squeeze(1)]

    sources, zeros = frames.cached(("windows", size, g, step, fallback), plan)
    y = _OnWindows.apply(x.flatten(0, 1), weight, conv.bias, sources, zeros)
    return (y if is_whole else frames.spread(y, size)).view(rows, size, -1)


def _windows(x: Tensor, weight: Tensor, sources: Tensor, zeros: Tensor) -> Tensor:
    return x.index_select(0, sources).index_fill_(0, zeros, 0).view(-1, weight.size(1))


class _OnWindows(torch.autograd.Function):
    """Gathers the windows again in the backward pass, since they are several times their input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *plan: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, *plan)
        return linear(_windows(x, weight, *plan), weight, bias).detach()  # Not a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, sources, zeros = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_x = grad_weight = None
        with torch.autocast("cpu", enabled=False):  # As in the forward pass.
            if needs_weight:
                grad_weight = linear(grad.mT, _windows(x, weight, sources, zeros).mT)
            if needs_x:
                parts = linear(grad, weight.mT).reshape(-1, x.size(1)).index_fill_(0, zeros, 0)
                grad_x = parts.new_zeros(x.shape).index_add_(0, sources, parts)
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None, None, None

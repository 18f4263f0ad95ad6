"""Depthwise and two-dimensional convolution on channels-last data.

Stock transposes to channels-first, where a depthwise kernel cannot use the CPU's vector units.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
    """Convolve ``[batch, time, channels]`` with ``[channels, 1, taps]``, zero-padded both sides."""
    if torch.is_grad_enabled():
        return _Depthwise.apply(x, weight, bias, padding)
    return _correlate(x, weight, bias, padding)


def conv2d(x: Tensor, conv: Any, swap: bool) -> Tensor:
    """Apply SpeechBrain's inner ``conv`` to a padded ``[batch, time, frequency, channels]``."""
    weight, stride, dilation = conv.weight, conv.stride, conv.dilation
    if not swap:  # Stock runs it over [frequency, time]. Turn the kernel instead of the data.
        weight, stride, dilation = weight.transpose(2, 3), stride[::-1], dilation[::-1]
    # With one input channel, only the weight's strides can ask torch for a channels-last result.
    weight = weight.clone(memory_format=torch.channels_last)
    y = F.conv2d(x.permute(0, 3, 1, 2), weight, conv.bias, stride, 0, dilation, conv.groups)
    return y.permute(0, 2, 3, 1)


def _correlate(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """``depthwise`` without its own backward pass."""
    y = torch.conv2d(_as_image(x), weight.unsqueeze(2), bias, 1, (0, padding), 1, x.size(2))
    return y.squeeze(2).transpose(1, 2)


def _as_image(x: Tensor, tall: bool = False) -> Tensor:
    """View ``[batch, time, channels]`` as a channels-last image, one pixel high or wide."""
    batch, time, channels = x.shape
    height, width = (time, 1) if tall else (1, time)
    strides = time * channels, 1, width * channels, channels
    return x.contiguous().as_strided((batch, channels, height, width), strides)


def _weight_gradients(
    x: Tensor, grad: Tensor, weight: Tensor, padding: int
) -> tuple[Tensor, Tensor]:
    """The gradients of ``depthwise`` for its weight and its bias.

    oneDNN vectorises this only for kernels up to 3 wide, but of any height, so time is the height.
    """
    x = F.pad(x, (0, 0, padding, padding)) if padding else x
    grad, x = _as_image(grad, tall=True), _as_image(x, tall=True)
    channels, ones, zeros = weight.size(0), (1, 1), (0, 0)
    _, grad_weight, grad_bias = torch.ops.aten.convolution_backward.default(
        *(grad, x, weight.unsqueeze(3), (channels,), ones, zeros, ones, False, zeros, channels),
        (False, True, True),
    )
    return grad_weight.squeeze(3), grad_bias


class _Depthwise(torch.autograd.Function):
    """``depthwise`` with a backward pass of differentiable operators, for higher derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return _correlate(x, weight, bias, padding).detach()  # Not a view: callers may write to it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        overhang = weight.size(2) - 1 - ctx.padding
        with torch.autocast("cpu", enabled=False):  # As in the forward pass.
            grad_x = depthwise(grad, weight.flip(2), None, overhang) if needs_x else None
            if not (needs_weight or needs_bias):
                return grad_x, None, None, None
            grad_weight, grad_bias = _weight_gradients(x, grad, weight, ctx.padding)
        return grad_x, grad_weight, grad_bias if needs_bias else None, None

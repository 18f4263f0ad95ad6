"""Depthwise and two-dimensional convolution on channels-last data."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ELEMENTS = 1 << 18  # 1 MiB of float32: a block of work that stays in cache.


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
    """Convolve ``[batch, time, channels]`` with ``[channels, 1, taps]``, zero-padded both sides."""
    if torch.is_grad_enabled():
        return _Depthwise.apply(x, weight, bias, padding)
    return correlate(x, weight, bias, padding)


def conv2d(x: Tensor, conv: Any, swap: bool) -> Tensor:
    """Apply SpeechBrain's inner ``conv`` to a padded ``[batch, time, frequency, channels]``."""
    weight, stride, dilation = conv.weight, conv.stride, conv.dilation
    if not swap:  # Stock runs it over [frequency, time]. Turn the kernel instead of the data.
        weight, stride, dilation = weight.transpose(2, 3), stride[::-1], dilation[::-1]
    # With one input channel, only the weight's strides can ask torch for a channels-last result.
    weight = weight.clone(memory_format=torch.channels_last)
    y = F.conv2d(x.permute(0, 3, 1, 2), weight, conv.bias, stride, 0, dilation, conv.groups)
    return y.permute(0, 2, 3, 1)


def correlate(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """``depthwise`` without its own backward pass."""
    batch, time, channels = x.shape
    strides = time * channels, 1, time * channels, channels  # Channels-last, of height 1.
    image = x.contiguous().as_strided((batch, channels, 1, time), strides)
    y = torch.conv2d(image, weight.unsqueeze(2), bias, 1, (0, padding), 1, channels)
    return y.squeeze(2).transpose(1, 2)


def weight_gradient(x: Tensor, grad: Tensor, padding: int) -> Tensor:
    """Slide ``grad`` over ``x`` as if it were the kernel, a block of rows at a time."""
    batch, time, channels = grad.shape
    rows = max(BLOCK_ELEMENTS // (time * channels), 1)
    frames = min(time, 512)  # The convolution's code is unrolled over its kernel's width.
    overlap = x.size(1) + 2 * padding - time
    x = (F.pad(x, (0, 0, padding, padding)) if padding else x).contiguous()
    total = grad.new_zeros(())
    for row in range(0, batch, rows):
        for start in range(0, time, frames):
            image = x[None, row : row + rows, start : start + frames + overlap].permute(0, 3, 1, 2)
            kernel = grad[None, row : row + rows, start : start + frames].permute(0, 3, 1, 2)
            total = total + F.conv2d(image, kernel.contiguous().transpose(0, 1), groups=channels)
    return total.reshape(channels, 1, -1)


class _Depthwise(torch.autograd.Function):
    """Its backward pass is made of differentiable operators, so higher derivatives work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return correlate(x, weight, bias, padding).detach()  # Not a view: callers may write to it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        overhang = weight.size(2) - 1 - ctx.padding
        with torch.autocast("cpu", enabled=False):
            return (
                depthwise(grad, weight.flip(2), None, overhang) if needs_x else None,
                weight_gradient(x, grad, ctx.padding) if needs_weight else None,
                grad.sum((0, 1)) if needs_bias else None,
                None,
            )

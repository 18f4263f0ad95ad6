"""Batch normalisation whose statistics come from the rows' own frames.

The padding is taken out, and the norm then runs as it always does, so running statistics and
``SyncBatchNorm``'s exchange need no code of ours.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.compat.torch_internals import BatchNorm, call_directly, is_intercepted
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing, is_plain_cpu
from robust_sb.swap.given import Function
from robust_sb.swap.proxy import Proxy


def on_own_frames(layer: Any, frames: Frames, x: Tensor) -> Tensor:
    """Run a batch norm of torch or SpeechBrain without the padding, which comes out as 0."""
    size = x.size(frames.dim)
    if frames.are_all(size):
        return _with_norm(layer, normalise, x)
    if frames.dim == x.dim() - 1 and is_plain_cpu(x) and frames.is_known:
        return frames.as_one_row(partial(_with_norm, layer, normalise), x)
    rows = x.movedim(frames.dim, 1).flatten(0, 1).unsqueeze(frames.dim)
    y = _with_norm(layer, partial(on_own_rows, frames=frames, size=size), rows)
    return y.squeeze(frames.dim).unflatten(0, (x.size(0), size)).movedim(1, frames.dim)


def on_own_rows(norm: Any, x: Tensor, frames: Frames, size: int) -> Tensor:
    """torch's ``norm`` on ``[batch * size, channels, ...]``."""
    if is_capturing() and not isinstance(norm, torch.nn.SyncBatchNorm):
        own = torch.arange(size, device=x.device) < frames.on(x.device).unsqueeze(1)
        return _by_mask(norm, x, own.view(-1, *[1] * (x.dim() - 1)))
    own = frames.own_places(size, x.device)
    return frames.spread(normalise(norm, x.index_select(0, own)), size)


def normalise(norm: Any, x: Tensor) -> Tensor:
    """``norm(x)``, but one value per channel is normalised by the running statistics."""
    if not lacks_statistics(norm, x):
        return call_directly(norm, x) if is_intercepted(norm) else norm(x)
    row = x.reshape(1, -1)
    if norm.running_mean is None:  # The value is its own mean.
        pair = row.expand(2, -1).reshape(2, -1, *[1] * (x.dim() - 2))
        return normalise(norm, pair)[0].reshape(x.shape)
    statistics = norm.running_mean.clone(), norm.running_var.clone()
    return F.batch_norm(row, *statistics, norm.weight, norm.bias, eps=norm.eps).reshape(x.shape)


def lacks_statistics(norm: Any, x: Tensor) -> bool:
    """Whether torch's ``norm`` would take its statistics from a single value per channel."""
    # A synchronised norm counts the other ranks' values too, and they would wait for this one.
    return (
        isinstance(norm, (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d))
        and (norm.training or norm.running_mean is None)
        and x.numel() == norm.num_features
    )


def _with_norm(layer: Any, function: Function, x: Tensor) -> Tensor:
    if isinstance(layer, BatchNorm):
        return function(layer, x)
    stock = getattr(layer, "_stock", type(layer))
    return stock.forward(Proxy(layer, norm=partial(function, layer.norm)), x)


def _by_mask(norm: Any, x: Tensor, own: Tensor) -> Tensor:
    """Batch norm by masks, in shapes that do not depend on the lengths, as a graph needs."""
    axes, shape = [0, *range(2, x.dim())], [1, -1] + [1] * (x.dim() - 2)
    count = own.sum() * x[0, 0].numel()
    wide = torch.where(own, x, 0).to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.sum(axes) / count.clamp(min=1)
    squares = torch.where(own, wide - mean.view(shape), 0).square().sum(axes)
    variance = squares / count.clamp(min=1)
    if norm.running_mean is not None:
        enough = count > 1
        mean = torch.where(enough, mean, norm.running_mean)
        variance = torch.where(enough, variance, norm.running_var)
        if norm.track_running_stats:
            norm.num_batches_tracked.add_(enough)
            rate = norm.momentum
            rate = 1 / norm.num_batches_tracked.clamp(min=1) if rate is None else rate
            unbiased = squares / (count - 1).clamp(min=1)
            for running, new in ((norm.running_mean, mean), (norm.running_var, unbiased)):
                running.add_(enough * rate * (new.detach() - running))
    y = (wide - mean.view(shape)) * (variance + norm.eps).rsqrt().view(shape)
    if norm.weight is not None:
        y = y * norm.weight.view(shape)
    if norm.bias is not None:
        y = y + norm.bias.view(shape)
    return torch.where(own, y, 0).to(x.dtype)

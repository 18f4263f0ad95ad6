"""Normalisation over time that leaves the padding out, also in an exported graph."""

import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.swap.batch_norm import on_own_frames


def standardise(x: Tensor, frames: Frames, eps: float = 1e-5) -> Tensor:
    """Zero mean and unit variance over each row's own frames and all the axes after time."""
    trailing = tuple(range(frames.dim, x.dim()))

    def mean(values: Tensor) -> Tensor:
        return frames.mean(values).mean(trailing, keepdim=True)

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = frames.fill(wide - mean(wide))
    return (centred * (mean(centred.square()) + eps).rsqrt()).to(x.dtype)


def channel_norm(norm: torch.nn.GroupNorm, frames: Frames, x: Tensor) -> Tensor:
    """``norm``, which has a group for each channel, on ``[batch, channels, time]``."""
    y = standardise(x, frames.along(2), norm.eps)
    return torch.addcmul(norm.bias.unsqueeze(1), y, norm.weight.unsqueeze(1)).to(x.dtype)


def batch_norm(norm: torch.nn.Module, frames: Frames, x: Tensor) -> Tensor:
    """``norm`` on the own frames of ``[batch, channels, time]``, with zeros after them."""
    frames = frames.along(2)
    return on_own_frames(norm, frames, x) if norm.training else frames.fill(norm(x))

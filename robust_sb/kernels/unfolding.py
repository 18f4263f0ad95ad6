"""A convolution over time as one matrix product, on the windows of the rows' own frames."""

from typing import Any

import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.padding import Geometry, source_frames
from robust_sb.kernels.products import linear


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
    windows = x.flatten(0, 1).index_select(0, sources)
    windows = windows.index_fill_(0, zeros, 0) if len(zeros) else windows
    y = linear(windows.view(len(own), weight.size(1)), weight, conv.bias)
    return (y if is_whole else frames.spread(y, size)).view(rows, size, -1)

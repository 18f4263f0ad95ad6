"""Layers that treat each frame by itself, run on a batch's own frames only."""

from typing import Any

from torch import Tensor

from robust_sb.core.frames import Frames


class Packed:
    """Stands in for ``layer`` on ``[batch, time, features]``, and gives zeros for the padding."""

    def __init__(self, layer: Any, frames: Frames) -> None:
        self.layer = layer
        self.frames = frames

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)  # WavLM's attention takes the weights and calls nothing.

    def __call__(self, x: Tensor) -> Tensor:
        batch, size = x.shape[:2]
        own = self.frames.own_places(size, x.device)
        y = self.layer(x.flatten(0, 1).index_select(0, own).unsqueeze(0)).squeeze(0)
        return y.new_zeros(batch * size, y.size(1)).index_copy_(0, own, y).view(batch, size, -1)

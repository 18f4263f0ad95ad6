"""The x-vector model from one frame up."""

import torch
from speechbrain.lobes.models import Xvector as stock
from speechbrain.nnet.pooling import StatisticsPooling
from torch import Tensor

from robust_sb.core.lengths import is_capturing
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.following import follow_all
from robust_sb.swap.layer import Layer


@drop_in
class Xvector(Layer, stock.Xvector):
    """Stock's speaker embedding model, with ``fallback`` and ``length_aware``."""

    def forward(
        self, x: Tensor, lens: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, the convolutions end at each row's end too."""
        num_frames = self._frames(x, lens, num_frames)
        if num_frames is not None:
            return follow_all(self.blocks, x, num_frames)[0]
        if not is_capturing():
            return self._stock_forward(x, lens)
        for (
            layer
        ) in self.blocks:  # Stock finds the pooling by catching errors, which export cannot.
            x = layer(x, lens) if isinstance(layer, StatisticsPooling) else layer(x)
        return x

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """One embedding for each row."""
        return torch.ones_like(num_frames)

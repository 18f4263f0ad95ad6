"""The interface that estimates how well a mixture was separated."""

import torch
from speechbrain.inference import metrics as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths
from robust_sb.swap.interface import Interface
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in


@drop_in
class SNREstimator(Interface, stock.SNREstimator):
    """Blind SNR. If ``length_aware`` it runs row by row: stock pairs sources with other rows."""

    _in_hparams = ("stat_pooling",)

    def estimate_batch(
        self, mix: Tensor, predictions: Tensor, lengths: Lengths | None = None
    ) -> Tensor:
        """As stock. Relative ``lengths`` may be passed, or carried on ``mix``."""
        if predictions.shape[:2] != mix.shape:
            raise ValueError(
                f"The mixture has shape {list(mix.shape)} and the sources "
                f"{list(predictions.shape)}. Pass [batch, time] and [batch, time, sources]."
            )
        both = torch.cat([mix.unsqueeze(2), predictions], 2)
        return self._by_row(lambda x, _: self._estimate(x), both, lengths, mixes_rows=True)

    def _estimate(self, both: Tensor) -> Tensor:
        """Silence stays silent, where stock divides it by its peak or its deviation of 0."""

        def encode(x: Tensor) -> Tensor:
            return self.mods.encoder(x.nan_to_num(0, 0, 0) if both.isfinite().all() else x)

        model = Proxy(self, mods=Proxy(self.mods, encoder=encode))
        return self._stock.estimate_batch(model, both[..., 0], both[..., 1:])

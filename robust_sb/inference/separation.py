"""Source separation with SepFormer, Conv-TasNet or any other encoder, mask network and decoder."""

from typing import Any

from speechbrain.inference import separation as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths
from robust_sb.core.padding import extend
from robust_sb.swap.interface import Interface
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in


@drop_in
class SepformerSeparation(Interface, stock.SepformerSeparation):
    """Source separation at any length. If ``length_aware``, a padded batch runs row by row."""

    def separate_batch(self, mix: Tensor, lengths: Lengths | None = None) -> Tensor:
        """As stock. Relative ``lengths`` may be passed, or carried on ``mix``."""
        separate = super().separate_batch
        return extend(self._by_row(lambda x, _: separate(x), mix, lengths), 1, mix.size(1))

    def separate_file(self, *args: Any, **kwargs: Any) -> Tensor:
        """As stock, but a silent source stays silent, where stock divides it by its peak of 0."""
        unscaled = []

        def separate_batch(mix: Tensor) -> Tensor:
            unscaled.append(self.separate_batch(mix))
            return unscaled[0]

        scaled = self._stock.separate_file(
            Proxy(self, separate_batch=separate_batch), *args, **kwargs
        )
        return scaled.masked_fill(unscaled[0] == 0, 0)

    def forward(self, mix: Tensor, lengths: Lengths | None = None) -> Tensor:
        return self.separate_batch(mix, lengths)

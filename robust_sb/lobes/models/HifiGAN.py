"""HiFi-GAN from one frame up."""

from typing import Any

from speechbrain.lobes.models import HifiGAN as stock
from torch import Tensor

from robust_sb.core.padding import Geometry, frames_for_stock, pad
from robust_sb.swap.conversion import Robust
from robust_sb.swap.layer import Layer
from robust_sb.swap.registry import drop_in


@drop_in
class HifiganGenerator(Robust, stock.HifiganGenerator):
    """HiFi-GAN's generator. Put the lengths on with ``carry(mel, lengths, dim=2)``."""

    _time_dim = 2


@drop_in
class UnitHifiganGenerator(Robust, stock.UnitHifiganGenerator):
    """HiFi-GAN's generator for units. For padded batches, use the ``UnitHIFIGAN`` interface."""


@drop_in
class DiscriminatorP(Layer, stock.DiscriminatorP):
    """The period discriminator, which reflects its input up to a whole number of periods."""

    _time_dim = 2

    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        self._require_frames(x)
        geometry = Geometry(0, -x.size(2) % self.period, 1, 1, "reflect")
        self._report_short(
            x, None, frames_for_stock(geometry), f"pads with fallback='{self.fallback}'"
        )
        return self._stock_forward(pad(x, 2, geometry, self.fallback))


@drop_in
class HifiganDiscriminator(Robust, stock.HifiganDiscriminator):
    """SpeechBrain's ``HifiganDiscriminator``, with ``fallback``."""

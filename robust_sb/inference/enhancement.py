"""Speech enhancement for any length. If ``length_aware``, a padded batch runs row by row."""

from typing import Any

import torch
from speechbrain.inference import enhancement as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths
from robust_sb.core.padding import extend
from robust_sb.swap.given import parameters
from robust_sb.swap.interface import Interface
from robust_sb.swap.registry import drop_in


class _Enhancer(Interface):
    def enhance_batch(self, noisy: Tensor, lengths: Lengths | None = None) -> Tensor:
        """As stock. Relative ``lengths`` may be passed, or carried on ``noisy``."""
        enhanced = self._by_row(lambda x, _: self._enhance(x, lengths), noisy, lengths)
        return extend(enhanced, 1, noisy.size(1)) if self.length_aware else enhanced

    def _enhance(self, noisy: Tensor, lengths: Any) -> Tensor:
        return super().enhance_batch(noisy, self._lengths_left(noisy, lengths))  # type: ignore[misc]


@drop_in
class SpectralMaskEnhancement(_Enhancer, stock.SpectralMaskEnhancement):
    """Enhancement that keeps digital silence silent. Stock scales its epsilon to full level."""

    _in_hparams = ("compute_stft",)

    def _enhance(self, noisy: Tensor, lengths: Any) -> Tensor:
        if lengths is None and "lengths" in parameters(self.mods.enhance_model):  # MetricGAN must.
            lengths = torch.ones(len(noisy), device=self.device)
        enhanced = super()._enhance(noisy, lengths)
        is_silent = (noisy == 0).all(1, keepdim=True)
        return enhanced.masked_fill(is_silent.to(enhanced.device), 0)


@drop_in
class WaveformEnhancement(_Enhancer, stock.WaveformEnhancement):
    """SpeechBrain's ``WaveformEnhancement``, with ``fallback`` and ``length_aware``."""


if hasattr(stock, "SGMSEEnhancement"):

    @drop_in
    class SGMSEEnhancement(_Enhancer, stock.SGMSEEnhancement):
        """SpeechBrain's ``SGMSEEnhancement``, with ``fallback`` and ``length_aware``."""

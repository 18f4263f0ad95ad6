"""The classifier interfaces, which agree with one file at a time if length-aware."""

from typing import Any

from speechbrain.inference import classifiers as stock
from torch import Tensor

from robust_sb.swap.interface import Interface
from robust_sb.swap.registry import drop_in


@drop_in
class EncoderClassifier(Interface, stock.EncoderClassifier):
    """SpeechBrain's ``EncoderClassifier``, with ``fallback`` and ``length_aware``."""

    _first_module = "compute_features"
    _min_samples = 0  # A policy's silence.

    def encode_batch(
        self, wavs: Tensor, wav_lens: Tensor | None = None, normalize: bool = False
    ) -> Tensor:
        wavs = wavs.unsqueeze(0) if wavs.dim() == 1 else wavs
        return self._with_carried_lengths(super().encode_batch, wavs, wav_lens, normalize)


@drop_in
class AudioClassifier(Interface, stock.AudioClassifier):
    """A classifier for any length. It averages all frames, so a padded batch runs row by row."""

    def classify_batch(self, wavs: Tensor, wav_lens: Tensor | None = None) -> Any:
        classify = super().classify_batch
        return self._by_row(lambda x, _: classify(x), wavs, wav_lens)

"""The interface for speech-to-unit translation."""

from typing import Any

from speechbrain.inference import ST as stock
from torch import Tensor

from robust_sb.swap.interface import EncodesBatches
from robust_sb.swap.registry import drop_in


@drop_in
class EncoderDecoderS2UT(EncodesBatches, stock.EncoderDecoderS2UT):
    """SpeechBrain's ``EncoderDecoderS2UT``, with ``fallback`` and ``length_aware``."""

    def translate_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
        return self._with_carried_lengths(super().translate_batch, wavs, wav_lens)

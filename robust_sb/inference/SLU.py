"""The interface for spoken language understanding."""

from typing import Any

from speechbrain.inference import SLU as stock
from torch import Tensor

from robust_sb.swap.interface import EncodesBatches
from robust_sb.swap.registry import drop_in


@drop_in
class EndToEndSLU(EncodesBatches, stock.EndToEndSLU):
    """SpeechBrain's ``EndToEndSLU``. ``fallback`` and ``length_aware`` reach its recogniser."""

    def decode_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
        return self._with_carried_lengths(super().decode_batch, wavs, wav_lens)

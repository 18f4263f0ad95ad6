"""The interface that plays back what a classifier listened to."""

from typing import Any

from speechbrain.inference import interpretability as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths
from robust_sb.swap.interface import Interface
from robust_sb.swap.registry import drop_in


@drop_in
class PIQAudioInterpreter(Interface, stock.PIQAudioInterpreter):
    """An interpreter. If ``length_aware`` it runs row by row, as stock takes the batch's peak."""

    def interpret_batch(
        self, wavs: Tensor, wav_lens: Lengths | None = None
    ) -> tuple[Tensor, list[Any]]:
        """As stock. Relative ``wav_lens`` may be passed, or carried on ``wavs``."""
        interpret = super().interpret_batch
        sound, labels = self._by_row(lambda x, _: interpret(x), wavs, wav_lens, mixes_rows=True)
        return sound, [[label for row in labels for label in row]]

"""Emotion diarization whose segments end where each row does."""

from typing import Any

from speechbrain.inference import diarization as stock
from torch import Tensor

from robust_sb.swap.interface import EncodesBatches
from robust_sb.swap.registry import drop_in


@drop_in
class Speech_Emotion_Diarization(EncodesBatches, stock.Speech_Emotion_Diarization):
    """Emotion diarization at any length. If ``length_aware``, a padded batch runs row by row."""

    _in_hparams = ("avg_pool",)

    def encode_batch(self, wavs: Tensor, wav_lens: Any) -> Tensor:
        return super().encode_batch(wavs.unsqueeze(0) if wavs.dim() == 1 else wavs, wav_lens)

    def diarize_batch(self, wavs: Tensor, wav_lens: Any, batch_id: Any) -> Any:
        diarize = super().diarize_batch
        return self._by_row(
            lambda x, rows: diarize(x, self._lengths_left(x, wav_lens), batch_id[rows]),
            wavs.unsqueeze(0) if wavs.dim() == 1 else wavs,
            wav_lens,
        )

"""The encoder interfaces, whose batches agree with one file at a time if length-aware."""

from speechbrain.inference import encoders as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths
from robust_sb.swap.interface import EncodesBatches, Interface
from robust_sb.swap.registry import drop_in


@drop_in
class WaveformEncoder(EncodesBatches, stock.WaveformEncoder):
    """SpeechBrain's ``WaveformEncoder``, with ``fallback`` and ``length_aware``."""


@drop_in
class MelSpectrogramEncoder(Interface, stock.MelSpectrogramEncoder):
    """SpeechBrain's ``MelSpectrogramEncoder``, with ``fallback`` and ``length_aware``."""

    _in_hparams = ("normalizer", "embedding_model")

    def mel_spectrogram(self, audio: Tensor) -> Tensor:
        """As stock, but audio too short to reflect is extended with zeros."""
        transform = getattr(super(), "mel_spectrogram", None) or super().mel_spectogram
        rows = audio.reshape(-1, audio.size(-1))
        mel = self._at_any_length(lambda x, _: transform(x), rows, slice(None), 1)
        return mel.reshape(*audio.shape[:-1], *mel.shape[1:])

    mel_spectogram = mel_spectrogram  # As early releases of SpeechBrain spell it.

    def encode_mel_spectrogram_batch(
        self, mel_specs: Tensor, lens: Lengths | None = None
    ) -> Tensor:
        encode = super().encode_mel_spectrogram_batch
        return self._with_carried_lengths(
            lambda x, lengths: encode(x.transpose(1, 2), lengths), mel_specs.transpose(1, 2), lens
        )

"""Vocoders from one frame up. If ``length_aware``, a padded batch runs row by row."""

from typing import Any

from speechbrain.inference import vocoders as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths, as_tensor
from robust_sb.core.padding import extend
from robust_sb.swap.interface import Interface
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

# Stock refuses fewer units than this, before its generator has seen them.
_UNITS_FOR_STOCK = 4


class _MelVocoder(Interface):
    def _decode(self, decode: Any, mel: Tensor, mel_lens: Any, hop_len: int | None) -> Tensor:
        """``decode`` each row's ``mel_lens`` frames, and mask the result as stock does."""
        mel_lens, lengths = as_tensor(mel_lens), None
        if mel_lens is not None and self.length_aware:
            if not 0 <= mel_lens.min() <= mel_lens.max() <= mel.size(-1):
                raise ValueError(
                    f"mel_lens runs from {mel_lens.min()} to {mel_lens.max()}, but the spectrogram "
                    f"has {mel.size(-1)} frames. Pass each row's number of frames."
                )
            lengths = mel_lens.cpu().double() / mel.size(-1)
        waveform = self._by_row(lambda own, _: decode(own), mel, lengths, dim=2)
        if mel_lens is None or hop_len is None:
            return waveform
        return self.mask_noise(waveform, mel_lens.to(waveform.device), hop_len)  # type: ignore[attr-defined]


@drop_in
class HIFIGAN(_MelVocoder, stock.HIFIGAN):
    """SpeechBrain's ``HIFIGAN``, with ``fallback`` and ``length_aware``."""

    _in_hparams = ("generator",)

    def decode_batch(
        self, spectrogram: Tensor, mel_lens: Lengths | None = None, hop_len: int | None = None
    ) -> Tensor:
        """As stock. In place of ``mel_lens``, the spectrogram may carry its lengths."""
        return self._decode(super().decode_batch, spectrogram, mel_lens, hop_len)


@drop_in
class DiffWaveVocoder(_MelVocoder, stock.DiffWaveVocoder):
    """SpeechBrain's ``DiffWaveVocoder``, with ``fallback`` and ``length_aware``."""

    _in_hparams = ("diffwave",)

    def decode_batch(
        self, mel: Tensor, hop_len: int, mel_lens: Lengths | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """As stock. In place of ``mel_lens``, the spectrogram may carry its lengths."""
        decode = super().decode_batch
        return self._decode(
            lambda own: decode(own, hop_len, None, *args, **kwargs), mel, mel_lens, hop_len
        )


@drop_in
class UnitHIFIGAN(Interface, stock.UnitHIFIGAN):
    """A vocoder from one unit up and in batches. It leaves the caller's units unchanged."""

    _in_hparams = ("generator",)

    def decode_batch(
        self, units: Tensor, spk: Tensor | None = None, lengths: Lengths | None = None
    ) -> Tensor:
        """As stock. Relative ``lengths`` may be passed, or carried on ``units``."""
        return self._by_row(
            lambda own, rows: self._decode(own, None if spk is None else spk[rows]),
            units,
            lengths,
            mixes_rows=bool(getattr(self.hparams.generator, "duration_predictor", False)),
        )

    def decode_unit(self, units: Tensor, spk: Tensor | None = None) -> Tensor:
        return self._decode(units[None], None if spk is None else spk[None])[0]

    def _decode(self, units: Tensor, spk: Tensor | None) -> Tensor:
        def infer(extended: Tensor, **kwargs: Any) -> Tensor:
            return self.infer(extended[:, : units.size(1)], **kwargs)

        speaker = {} if spk is None else {"spk": spk}  # Early releases take none.
        extended = extend(units, 1, _UNITS_FOR_STOCK).clone()
        return self._stock.decode_batch(Proxy(self, infer=infer), extended, **speaker)

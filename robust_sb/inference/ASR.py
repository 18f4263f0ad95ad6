"""ASR interfaces whose ``transcribe_batch`` agrees with one file at a time, if length-aware."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from speechbrain.inference import ASR as stock
from torch import Tensor

from robust_sb.core.lengths import to_num_frames
from robust_sb.inference._exact import follow_waveforms, needs_exact_lengths
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.proxy import Proxy


class _Recogniser(Robust):
    if TYPE_CHECKING:
        mods: Any
        device: Any

    def encode_batch(self, wavs: Tensor, wav_lens: Tensor) -> Tensor:
        """As stock."""
        if needs_exact_lengths(self, self.mods.encoder):
            return self.encode_with_lengths(wavs, wav_lens)[0]
        return super().encode_batch(wavs, wav_lens)  # type: ignore[misc]

    def encode_with_lengths(self, wavs: Tensor, wav_lens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's output and its exact relative lengths."""
        encoded, lengths = follow_waveforms(self.mods.encoder, wavs, wav_lens, self.device)
        if getattr(self, "transformer_beam_search", False):
            encoded = self.mods.transformer.encode(encoded, lengths)
        return encoded, lengths

    def _ready(self, wavs: Tensor, wav_lens: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The arguments under which stock's ``transcribe_batch`` searches with exact lengths."""
        if not needs_exact_lengths(self, self.mods.encoder):
            return self, wavs, wav_lens
        with torch.no_grad():
            encoded, lengths = self.encode_with_lengths(wavs, wav_lens)
        return Proxy(self, encode_batch=lambda *_: encoded), wavs, lengths


@drop_in
class EncoderASR(_Recogniser, stock.EncoderASR):
    """Stock's CTC interface, with ``fallback`` and ``length_aware``."""

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield "decoding_function", self.decoding_function

    def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> tuple[list[str], list[Any]]:
        """As stock."""
        return stock.EncoderASR.transcribe_batch(*self._ready(wavs, wav_lens))


@drop_in
class EncoderDecoderASR(_Recogniser, stock.EncoderDecoderASR):
    """Stock's attention and transducer interface, with ``fallback`` and ``length_aware``."""

    def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> tuple[list[str], list[Any]]:
        """As stock."""
        if not (self.transducer_beam_search and needs_exact_lengths(self, self.mods.encoder)):
            return stock.EncoderDecoderASR.transcribe_batch(*self._ready(wavs, wav_lens))
        # The transducer search takes no lengths, so it gets one row at a time.
        with torch.no_grad():
            encoded, lengths = self.encode_with_lengths(wavs, wav_lens)
            counts = to_num_frames(lengths, encoded.size(1), len(encoded)).tolist()
            tokens: list[list[int]] = [
                self.mods.decoder(row[None, :count])[0][0] if count else []
                for row, count in zip(encoded, counts, strict=True)
            ]
        return [self.tokenizer.decode_ids(row) for row in tokens], tokens

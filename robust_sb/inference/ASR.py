"""ASR interfaces whose ``transcribe_batch`` agrees with one file at a time, if length-aware."""

from collections.abc import Iterator
from typing import Any

from speechbrain.inference import ASR as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.swap.following import follow
from robust_sb.swap.interface import EncodesBatches
from robust_sb.swap.registry import drop_in


class _Transcriber(EncodesBatches):
    def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> tuple[list[str], list[Any]]:
        """As stock."""
        return self._with_carried_lengths(super().transcribe_batch, wavs, wav_lens)  # type: ignore[misc]


class _Recogniser(_Transcriber):
    def encode_with_lengths(self, wavs: Tensor, wav_lens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's output and its exact relative lengths."""
        wavs = wavs.to(self.device).float()
        encoder, frames = self.mods.encoder, Frames.of(wavs, wav_lens)
        if isinstance(encoder, LengthsCapableSequential):
            encoded, lengths = encoder.forward_with_lengths(wavs, wav_lens)
        else:
            encoded, frames = follow(encoder, self._site.child("mods.encoder"), frames, wavs)
            lengths = frames.relative(encoded)
        if getattr(self, "transformer_beam_search", False):
            encoded = self.mods.transformer.encode(encoded, lengths)
        return encoded, lengths


@drop_in
class EncoderASR(_Recogniser, stock.EncoderASR):
    """Stock's CTC interface, with ``fallback`` and ``length_aware``."""

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield "decoding_function", self.decoding_function


@drop_in
class EncoderDecoderASR(_Recogniser, stock.EncoderDecoderASR):
    """Stock's attention and transducer interface, with ``fallback`` and ``length_aware``."""


@drop_in
class WhisperASR(_Transcriber, stock.WhisperASR):
    """Stock's, which hands each row's length to the model on the audio."""


if hasattr(stock, "SpeechLLMASR"):

    @drop_in
    class SpeechLLMASR(EncodesBatches, stock.SpeechLLMASR):
        """Stock's. Its prompt follows the audio, so a padded batch is transcribed row by row."""

        def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
            """As stock."""
            transcribe = super().transcribe_batch
            return self._by_row(
                lambda x, _: transcribe(x, self._lengths_left(x, wav_lens)), wavs, wav_lens
            )

"""ASR interfaces whose ``transcribe_batch`` agrees with one file at a time, if length-aware."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from speechbrain.inference import ASR as stock
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.core.snapshot import reachable
from robust_sb.ragged.notices import suppress_length_warnings
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import plain
from robust_sb.swap.interface import EncodesBatches, Interface
from robust_sb.swap.policy import USUAL_RATE
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

WHISPER_SECONDS = 30


class _Transcriber(EncodesBatches):
    def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> tuple[list[str], list[Any]]:
        return self._with_carried_lengths(super().transcribe_batch, wavs, wav_lens)  # type: ignore[misc]


@drop_in
class EncoderASR(_Transcriber, stock.EncoderASR):
    """SpeechBrain's CTC interface, with ``fallback`` and ``length_aware``."""

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield "decoding_function", self.decoding_function


@drop_in
class EncoderDecoderASR(_Transcriber, stock.EncoderDecoderASR):
    """SpeechBrain's attention and transducer interface, with ``fallback`` and ``length_aware``."""


@drop_in
class WhisperASR(_Transcriber, stock.WhisperASR):
    """Whisper. A row that is longer than its window gets the whole text of ``transcribe_file``."""

    def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> tuple[list[Any], list[Any]]:
        window = WHISPER_SECONDS * getattr(self.hparams, "sample_rate", USUAL_RATE)
        is_possible = self.length_aware and hasattr(self._stock, "transcribe_file_streaming")
        if wavs.size(1) <= window or not is_possible:
            return super().transcribe_batch(wavs, wav_lens)
        counts = self._own_frames(wavs, wav_lens, 1).tolist()
        wavs, results = plain(wavs), {}
        if short := [row for row, count in enumerate(counts) if count <= window]:
            lengths = torch.tensor([counts[row] / window for row in short])
            found = super().transcribe_batch(wavs[short, :window], lengths)
            results = dict(zip(short, zip(*found, strict=True), strict=True))
        rows = [results.get(i) or self._transcribe_long(wavs[i, :n]) for i, n in enumerate(counts)]
        return [words for words, _ in rows], [tokens for _, tokens in rows]

    def _may_split(self) -> bool:
        return False  # Each row fills the window, whatever its length.

    def _transcribe_long(self, wav: Tensor) -> tuple[Any, list[int]]:
        # Stock leaves this clip's language and prompt on the searcher, so it gets a copy.
        mods = Proxy(self.mods, decoder=copy.copy(self.mods.decoder))
        reader = Proxy(self, load_audio=lambda _: wav.float(), mods=mods)
        segments = list(self._stock.transcribe_file_streaming(reader, "", verbose=True))
        text = " ".join(segment.words for segment in segments if segment.words)
        if self.hparams.normalized_transcripts:
            text = self.tokenizer.normalize(text).split(" ")
        return text, [token for segment in segments for token in segment.tokens]


@drop_in
class StreamingASR(Interface, stock.StreamingASR):
    """Streaming recognition. From the first padded chunk on, each stream is encoded by itself."""

    _in_hparams = ("fea_streaming_extractor",)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield from Interface._parts(self)  # The plan asks this of stock's class too.
        decode = self.hparams.decoding_function
        yield "decoding_function", [*getattr(decode, "args", ()), getattr(decode, "__self__", None)]

    def encode_chunk(self, context: Any, chunk: Tensor, chunk_len: Tensor | None = None) -> Tensor:
        encode, samples = super().encode_chunk, Frames.of(chunk, chunk_len)
        streams = getattr(context, "streams", None)
        with suppress_length_warnings():
            if not self.length_aware or (streams is None and samples.are_all(chunk.size(1))):
                return encode(context, chunk, chunk_len)
            context.streams = streams or [_stream_of(context, row) for row in range(len(chunk))]
            rows = zip(context.streams, chunk.split(1), samples.tolist(), strict=True)
            states = [encode(stream, row[:, :n])[0] if n else None for stream, row, n in rows]
            like = next((own for own in states if own is not None), None)
            if like is None:
                like = encode(_stream_of(context, 0), chunk[:1])[0]
        parts = [like[:0] if own is None else own for own in states]
        context.counts = torch.tensor([len(part) for part in parts], device="cpu")
        return extend(pad_sequence(parts, batch_first=True), 1, 1)

    def decode_chunk(self, context: Any, x: Tensor) -> Any:
        """As stock. Each stream ends where the ``encode_chunk`` before this found it to."""
        if (counts := vars(context).pop("counts", None)) is not None:
            x = carry_both(x, Frames(counts).relative(x), self._site.notices)[0]
        with suppress_length_warnings():
            return super().decode_chunk(context, x)


def _stream_of(context: Any, row: int) -> Any:
    """A copy of what a context's encoder keeps, for one row. Its tensors have the rows first."""
    kept = context.fea_extractor_context, context.encoder_context
    tensors = [part for _, part in reachable(kept) if isinstance(part, Tensor)]
    features, encoder = copy.deepcopy(kept, {id(x): x[row : row + 1].clone() for x in tensors})
    return replace(context, fea_extractor_context=features, encoder_context=encoder)


if hasattr(stock, "SpeechLLMASR"):

    @drop_in
    class SpeechLLMASR(EncodesBatches, stock.SpeechLLMASR):
        """A speech LLM. Its prompt follows the audio, so a padded batch runs row by row."""

        def transcribe_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
            transcribe = super().transcribe_batch
            return self._by_row(
                lambda x, _: transcribe(x, self._lengths_left(x, wav_lens)), wavs, wav_lens
            )

"""``transcribe``: sort recordings by length, fill batches by seconds, and go on past a bad file."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from speechbrain.inference.interfaces import Pretrained
from tqdm import tqdm

from robust_sb.core.diagnosis import describe
from robust_sb.corpus.audio import AudioError, audio_info
from robust_sb.shipping.inputs import (
    LONGEST_PASS,
    Clip,
    Recording,
    TranscribeError,
    recordings_in,
    whole,
    windows,
)
from robust_sb.shipping.recognisers import Recogniser, load_recogniser

logger = logging.getLogger(__name__)

BATCH_SECONDS = 60.0


class Transcript(NamedTuple):
    """One recording's ``text``, or the ``error`` that it met. ``id`` is its ID in a manifest."""

    path: str
    text: str | None = None
    error: str | None = None
    id: str | None = None


def transcribe(
    model: str | os.PathLike[str] | Pretrained,
    audio: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    device: str | None = None,
    max_batch_seconds: float = BATCH_SECONDS,
    replacements: Mapping[str, Any] | None = None,
) -> Iterator[Transcript]:
    """Yield a ``Transcript`` for each recording as it is done, the shortest first.

    Each gets the text that it gets alone. One of over 30 s is read and decoded in overlapping
    windows, so that its length does not add to the memory.

    Arguments
    ---------
    model : path, hub name or interface
        SpeechBrain's ``EncoderASR``, ``EncoderDecoderASR`` or ``WhisperASR``, or a CTC or Whisper
        model of transformers.
    audio : path, or several
        Files, folders and manifests. Any rate and number of channels will do.
    device : str
        By default a GPU if there is one. An interface stays where it is.
    max_batch_seconds : float
        The most audio in a batch, with its padding. A longer clip runs alone.
    replacements : dict
        Values for a manifest's variables. ``data_root`` is by default the manifest's folder.

    Raises
    ------
    TranscribeError, ManifestError
        At the call, before any work, if the model or a manifest cannot be read.
    """
    if not max_batch_seconds > 0:
        raise TranscribeError(f"max_batch_seconds must be above 0, not {max_batch_seconds}.")
    names = [audio] if isinstance(audio, str | os.PathLike) else audio
    recordings = recordings_in(names, replacements or {})
    return _Job(load_recogniser(model, device), max_batch_seconds).run(recordings)


class _Job:
    def __init__(self, recogniser: Recogniser, max_batch_seconds: float) -> None:
        self.recogniser, self.rate = recogniser, recogniser.sample_rate
        self.limit = max_batch_seconds * self.rate

    def run(self, recordings: Sequence[Recording]) -> Iterator[Transcript]:
        timed = []
        for recording in recordings:
            try:
                info = audio_info(recording.source)
                timed.append((info.num_samples / info.sample_rate, recording))
            except (OSError, ValueError) as error:
                yield _failed(recording, error)
        timed.sort(key=lambda pair: pair[0])
        total = round(sum(seconds for seconds, _ in timed))
        with tqdm(total=total, unit="s of audio", disable=None, leave=False) as self.progress:
            unread: list[Transcript] = []
            short = self._read([r for seconds, r in timed if seconds <= LONGEST_PASS], unread)
            for batch in self._batches(short):
                yield from self._transcripts(batch)
                while unread:
                    yield unread.pop(0)
            yield from unread
            for seconds, recording in timed:
                if seconds > LONGEST_PASS:
                    yield self._in_windows(recording, seconds)

    def _read(
        self, recordings: Iterable[Recording], unread: list[Transcript]
    ) -> Iterator[tuple[Recording, Clip]]:
        for recording in recordings:
            try:
                yield recording, whole(recording.source, self.rate)
            except (OSError, ValueError) as error:
                unread.append(_failed(recording, error))

    def _batches(
        self, clips: Iterable[tuple[Recording, Clip]]
    ) -> Iterator[list[tuple[Recording, Clip]]]:
        batch: list[tuple[Recording, Clip]] = []
        longest = 0
        for recording, clip in clips:
            size = self.recogniser.padded_size(len(clip.samples))
            if batch and (len(batch) + 1) * max(longest, size) > self.limit:
                yield batch
                batch, longest = [], 0
            batch.append((recording, clip))
            longest = max(longest, size)
        if batch:
            yield batch

    def _transcripts(self, batch: list[tuple[Recording, Clip]]) -> Iterator[Transcript]:
        """Transcribe a batch. If it fails, try its halves, so that only the bad file is lost."""
        try:
            texts = self._texts([clip for _, clip in batch])
        except Exception as error:
            if len(batch) == 1:
                yield _failed(batch[0][0], error)
                return
        else:
            for (recording, _), text in zip(batch, texts, strict=True):
                yield Transcript(recording.path, text, None, recording.id)
            return
        yield from self._transcripts(batch[: len(batch) // 2])
        yield from self._transcripts(batch[len(batch) // 2 :])

    def _in_windows(self, recording: Recording, seconds: float) -> Transcript:
        size, context = self.recogniser.window, self.recogniser.context
        message = "%s lasts %.0f s, so it is decoded in overlapping windows of up to %g s."
        logger.warning(message, ascii(recording.id or recording.path), seconds, size)
        clips = ((recording, clip) for clip in windows(recording.source, self.rate, size, context))
        try:
            parts = [self._texts([clip for _, clip in batch]) for batch in self._batches(clips)]
        except Exception as error:
            return _failed(recording, error)
        text = " ".join(text for texts in parts for text in texts if text)
        return Transcript(recording.path, text, None, recording.id)

    def _texts(self, clips: list[Clip]) -> list[str]:
        heard = [clip for clip in clips if len(clip.samples)]
        with torch.no_grad():
            texts = iter(self.recogniser(heard) if heard else ())
        self.progress.update(round(sum(clip.stop - clip.start for clip in clips) / self.rate))
        return [next(texts).strip() if len(clip.samples) else "" for clip in clips]


def _failed(recording: Recording, error: Exception) -> Transcript:
    reason = str(error) if isinstance(error, AudioError | FileNotFoundError) else describe(error)
    return Transcript(recording.path, None, reason, recording.id)

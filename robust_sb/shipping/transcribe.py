"""``transcribe``: sort recordings by length, fill batches by seconds, and go on past a bad file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from speechbrain.inference.interfaces import Pretrained
from tqdm import tqdm

from robust_sb.core.diagnosis import describe
from robust_sb.corpus.errors import AudioError
from robust_sb.corpus.sources import Segment
from robust_sb.running.script import say
from robust_sb.shipping.inputs import Recording, TranscribeError, recordings_in
from robust_sb.shipping.loading import load_recogniser
from robust_sb.shipping.reading import LONGEST_PASS, Clip, clips_of, measure
from robust_sb.shipping.recognisers import Recogniser
from robust_sb.shipping.results import Transcript, earlier_results, word_error_rate, written

T = TypeVar("T")


def transcribe(
    model: str | os.PathLike[str] | Pretrained,
    audio: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    language: str | None = None,
    channel: int | str | None = None,
    device: str | None = None,
    precision: str = "fp32",
    max_batch_seconds: float | None = None,
    replacements: Mapping[str, Any] | None = None,
) -> Iterator[Transcript]:
    """Yield a ``Transcript`` for each recording as it is done, the shortest first.

    ``model`` is a folder, a hub name or a loaded interface, which stays on its device. ``audio`` is
    files, folders and manifests, and ``replacements`` has values for a manifest's variables. The
    other options are those of ``robust-sb transcribe``. With ``resume``, what the ``output`` holds
    already is not yielded. Raises ``TranscribeError`` or ``ManifestError`` before any work.
    """
    names = [audio] if isinstance(audio, str | os.PathLike) else list(audio)
    if max_batch_seconds is not None and not max_batch_seconds > 0:
        raise TranscribeError(f"max_batch_seconds must be above 0, not {max_batch_seconds}.")
    if not (channel in (None, "each") or str(channel).isdecimal()):
        raise TranscribeError(f"The channel is a number from 0, or 'each', not {channel!r}.")
    if resume and (overwrite or output is None):
        raise TranscribeError("--resume needs the --output to go on with, and no --overwrite.")
    if output and os.path.realpath(output) in map(os.path.realpath, names):
        raise TranscribeError(f"{output} is also an input. Name another output.")
    kept = earlier_results(Path(output), overwrite, resume) if output else []
    recordings = recordings_in(names, replacements or {})
    job = _Job(load_recogniser(model, device, precision, language), max_batch_seconds)
    results = _scored(recordings, kept, job.run(recordings, channel, set(map(_key, kept))))
    return written(Path(output), kept, results) if output else results


def _key(each: Recording | Transcript) -> tuple[Any, ...]:
    return os.path.abspath(each.path), each.id, each.channel


def _scored(
    recordings: list[Recording], kept: list[Transcript], new: Iterator[Transcript]
) -> Iterator[Transcript]:
    """Pass the results on, and then say the WER of those that have a reference."""
    references = {_key(r)[:2]: r.reference for r in recordings if r.reference is not None}
    pairs = []
    for place, result in enumerate(chain(kept, new)):
        if result.text is not None and (key := _key(result)[:2]) in references:
            pairs.append((references[key], result.text))
        if place >= len(kept):
            yield result
    if pairs:
        rate = word_error_rate(*zip(*pairs, strict=True))
        say(f"WER: {rate:.2f}% on {len(pairs)} utterances, without case and punctuation.")


class _Job:
    def __init__(self, recogniser: Recogniser, max_batch_seconds: float | None) -> None:
        self.recogniser, self.rate = recogniser, recogniser.sample_rate
        self.limit = (max_batch_seconds or recogniser.batch_seconds) * self.rate

    def run(
        self, recordings: Sequence[Recording], channel: Any, done: set[Any]
    ) -> Iterator[Transcript]:
        timed: list[tuple[float, Recording]] = []
        for recording in recordings:
            try:
                seconds, count = measure(Segment.of(recording.source))
            except (OSError, ValueError) as error:
                yield _failed(recording, error)
                continue
            channels = range(count) if channel == "each" else [channel and int(channel)]
            timed += [(seconds, recording._replace(channel=each)) for each in channels]
        timed = sorted((pair for pair in timed if _key(pair[1]) not in done), key=lambda p: p[0])
        total, aside = round(sum(seconds for seconds, _ in timed)), list[Any]()
        with tqdm(total=total, unit="s of audio", disable=None, leave=False) as self.progress:
            for batch in self._batches(self._single_clips((r for _, r in timed), aside)):
                yield from self._transcripts(batch)
            yield from map(self._in_windows, aside)

    def _clips(self, recording: Recording) -> Iterator[Clip]:
        segment, model = Segment.of(recording.source), self.recogniser
        if recording.channel is not None:
            segment = segment._replace(channel=recording.channel)
        return model.speech_in(clips_of(segment, self.rate, model.window, model.context))

    def _single_clips(
        self, recordings: Iterable[Recording], aside: list[Recording]
    ) -> Iterator[tuple[Recording, Clip]]:
        """Those that need one pass. The others, and those that fail, are put ``aside``."""
        for recording in recordings:
            try:
                (clip,) = islice(self._clips(recording), 2)
            except (OSError, ValueError):
                aside.append(recording)
            else:
                yield recording, clip

    def _batches(self, clips: Iterable[tuple[T, Clip]]) -> Iterator[list[tuple[T, Clip]]]:
        batch: list[tuple[T, Clip]] = []
        longest = 0
        for owner, clip in clips:
            size = LONGEST_PASS * self.rate if self.recogniser.fills_window else len(clip.samples)
            if batch and (len(batch) + 1) * max(longest, size) > self.limit:
                yield batch
                batch, longest = [], 0
            batch.append((owner, clip))
            longest = max(longest, size)
        if batch:
            yield batch

    def _transcripts(self, batch: list[tuple[Recording, Clip]]) -> Iterator[Transcript]:
        """Transcribe a batch. If it fails, try its halves, so that only the bad file is lost."""
        try:
            texts = self._texts(self.recogniser, batch)
        except Exception as error:  # A model's YAML may name any code.
            if len(batch) == 1:
                yield _failed(batch[0][0], error)
                return
        else:
            for (recording, _), text in zip(batch, texts, strict=True):
                yield Transcript(
                    recording.path, text.strip(), None, recording.id, recording.channel
                )
            return
        yield from self._transcripts(batch[: len(batch) // 2])
        yield from self._transcripts(batch[len(batch) // 2 :])

    def _in_windows(self, recording: Recording) -> Transcript:
        texts: list[str] = []
        try:
            model = None
            for batch in self._batches((recording, clip) for clip in self._clips(recording)):
                model = model or self.recogniser.for_recording(batch[0][1])
                texts += filter(str.strip, self._texts(model, batch))
        except Exception as error:
            return _failed(recording, error)
        text = self.recogniser.joiner.join(texts).strip()
        return Transcript(recording.path, text, None, recording.id, recording.channel)

    @torch.no_grad()
    def _texts(self, recogniser: Recogniser, batch: list[tuple[Recording, Clip]]) -> list[str]:
        """Digital silence has no text, whatever a model would make of it."""
        has_sound = [bool((clip.samples != clip.samples[:1]).any()) for _, clip in batch]
        clips = [clip for (_, clip), is_kept in zip(batch, has_sound, strict=True) if is_kept]
        texts = iter(recogniser(clips) if clips else ())
        self.progress.update(round(sum(clip.stop - clip.start for _, clip in batch) / self.rate))
        return [next(texts) if is_kept else "" for is_kept in has_sound]


def _failed(recording: Recording, error: Exception) -> Transcript:
    reason = str(error) if isinstance(error, AudioError | FileNotFoundError) else describe(error)
    return Transcript(recording.path, None, reason, recording.id, recording.channel)

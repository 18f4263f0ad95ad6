"""Hold each utterance of a manifest against what the model needs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from robust_sb.check.recordings import Listener, Problem, Recording, declared_seconds
from robust_sb.check.result import CheckError, Finding, Result
from robust_sb.check.stock_loader import try_stock_loader
from robust_sb.core.ctc import frames_needed
from robust_sb.corpus.audio import AudioInfo
from robust_sb.corpus.entries import (
    AUDIO_COLUMNS,
    AUDIO_SUFFIXES,
    LENGTH_COLUMNS,
    TEXT_COLUMNS,
    Entry,
    Manifest,
)
from robust_sb.corpus.errors import shorten
from robust_sb.corpus.manifest import read_manifest
from robust_sb.corpus.resampling import resampled_length

_CHUNK = 256


@dataclass
class DataCheck:
    """Checks manifests, adding to ``result``, whose minimum and sample rate it judges by.

    CTC targets are checked when both ``tokenize`` and ``count_frames`` are given. Without
    ``read_audio``, the declared durations stand in for the audio; with ``decode``, every sample is
    read. ``audio_path`` is a template such as ``{data_root}/fold{fold}/{wav}``.
    """

    result: Result
    replacements: Mapping[str, Any]
    tokenize: Callable[[str], Sequence[Any]] | None = None
    count_frames: Callable[[int], int] | None = None
    audio_key: str | None = None
    text_key: str | None = None
    read_audio: bool = True
    jobs: int = 2
    decode: bool = False
    audio_path: str | None = None
    segment_unit: str | None = None
    check_rate: bool = True

    def run(self, path: str) -> None:
        """Check one manifest."""
        manifest = read_manifest(path, self.replacements, segment_unit=self.segment_unit)
        self.result.notes += map(shorten, manifest.notes)
        self._check_entries(manifest)
        format, first = manifest.format, manifest.entries[0]
        del manifest  # Stock's loader is about to hold as much again.
        try_stock_loader(self.result, path, format, first, self.replacements)

    def _check_entries(self, manifest: Manifest) -> None:
        columns = {name for entry in manifest.entries for name in entry.fields}
        text_key = _column(
            manifest,
            columns,
            [self.text_key] if self.text_key else TEXT_COLUMNS,
            "Name it with --text-column." if self.text_key or self.tokenize else None,
        )
        seen, remarks = set(), Counter[str]()
        recordings = self._recordings(manifest, columns)
        for entry, recording in zip(manifest.entries, recordings, strict=True):
            problems = [*self._judge(entry, recording, text_key)]
            if entry.id in seen:
                problems.append(("duplicate_id", f"{manifest.where(entry)} repeats this ID."))
            seen.add(entry.id)
            for remark in recording.remarks:
                remarks[remark] += 1
            for kind, message in problems:
                self.result.findings.append(
                    Finding(kind, entry.id, shorten(message), manifest.path)
                )
        self.result.notes += [f"{manifest.path}, {n} rows: {text}." for text, n in remarks.items()]
        self.result.num_utterances += len(manifest.entries)

    def _recordings(self, manifest: Manifest, columns: set[str]) -> Iterator[Recording]:
        remedy = "Name it with --audio-column, or spell the path out with --audio-path."
        names = [self.audio_key] if self.audio_key else AUDIO_COLUMNS
        needed = self.read_audio and not self.audio_path
        key = _column(manifest, columns, names, remedy if needed else None) or "wav"
        length_key = _column(manifest, columns, LENGTH_COLUMNS, None)
        entries = manifest.entries
        if not self.read_audio:
            if declared_seconds(entries[0].fields, key, length_key) is None:
                _column(manifest, columns, LENGTH_COLUMNS, "--no-audio needs one.")
            return (self._as_declared(declared_seconds(e.fields, key, length_key)) for e in entries)
        if key == "mix_wav" and all(entry.fields.get("duration") == 1 for entry in entries):
            length_key = None
            self.result.notes.append(
                f"{manifest.path}: every duration is 1.0, which separation recipes write in place "
                "of the real one. They were not compared with the audio."
            )
        others = [] if self.audio_key or self.audio_path else sorted(columns - {key})
        others = [name for name in others if name.endswith(AUDIO_SUFFIXES)]
        listen = Listener(key, self.audio_path, self.replacements, others, length_key, self.decode)
        return self._listen_to_all(entries, listen)

    def _listen_to_all(self, entries: list[Entry], listen: Listener) -> Iterator[Recording]:
        def read(start: int) -> list[Recording]:
            return [listen(entry.id, entry.fields) for entry in entries[start : start + _CHUNK]]

        pool = ThreadPoolExecutor(self.jobs)
        try:
            with tqdm(
                total=len(entries), desc="Reading audio", unit=" files", delay=0.5, disable=None
            ) as bar:
                for recordings in pool.map(read, range(0, len(entries), _CHUNK)):
                    bar.update(len(recordings))
                    yield from recordings
        finally:
            pool.shutdown(cancel_futures=True)

    def _as_declared(self, seconds: float | None) -> Recording:
        rate = self.result.sample_rate
        if seconds is None or not 0 <= seconds * rate < math.inf:
            return Recording(None, [("duration_mismatch", f"The declared duration is {seconds}.")])
        return Recording(AudioInfo(round(seconds * rate), rate, 1))

    def _judge(self, entry: Entry, recording: Recording, text_key: str | None) -> Iterator[Problem]:
        value = entry.fields.get(text_key or "")
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        has_text = value is not None and bool(text.strip())
        if text_key and not has_text:
            yield "empty_text", f"The transcript ({text_key}) is empty."
        if (info := recording.info) is None:
            yield from recording.problems
            return

        rate, needed = self.result.sample_rate, self.result.min_samples
        seconds = info.num_samples / info.sample_rate
        resampled = resampled_length(info.num_samples, info.sample_rate, rate)
        self.result.durations.append(seconds)
        if self.check_rate and info.sample_rate != rate:
            yield "sample_rate", f"Recorded at {info.sample_rate} Hz; the model expects {rate} Hz."
        if info.channels != 1:
            yield "channels", f"Has {info.channels} channels; the model expects 1."
        yield from recording.problems
        if info.num_samples == 0:
            yield "empty_audio", "Has no samples."
            return
        # Many recipes never resample, so a file at another rate has to be long enough both ways.
        if min(info.num_samples, resampled) < needed:
            size = f"{info.num_samples} samples ({seconds:.3f} s)"
            if resampled != info.num_samples:
                size += f", or {resampled} if resampled"
            yield "too_short", f"Has {size}; the model needs {needed}."
        if has_text and self.tokenize and self.count_frames:
            tokens, frames = self.tokenize(text), self.count_frames(resampled)
            # Counting repeats is the slow part, and no target needs twice its length.
            if frames < 2 * len(tokens) and frames < (wanted := frames_needed(tokens)):
                yield (
                    "ctc_infeasible",
                    f"Gives {frames} frames, but CTC needs {wanted} for "
                    f"{len(tokens)} tokens and {wanted - len(tokens)} repeated.",
                )


def _column(
    manifest: Manifest, columns: set[str], names: Sequence[str], remedy: str | None
) -> str | None:
    """The first of ``names`` that the manifest has. With a ``remedy``, it has to have one."""
    name = next((name.lower() for name in names if name.lower() in columns), None)
    if name is None and remedy:
        raise CheckError(
            f"{manifest.path} has no column {' or '.join(names)}, only {sorted(columns)}. {remedy}"
        )
    return name

"""Hold each utterance of a manifest against what the model needs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from speechbrain.dataio.dataset import DynamicItemDataset
from tqdm import tqdm

from robust_sb.check.result import CheckError, Finding, Result
from robust_sb.core.ctc import frames_needed
from robust_sb.core.diagnosis import describe
from robust_sb.corpus.audio import AudioError, AudioInfo, audio_info, audio_source
from robust_sb.corpus.manifest import (
    AUDIO_COLUMNS,
    LENGTH_COLUMNS,
    TEXT_COLUMNS,
    Entry,
    Manifest,
    read_manifest,
)

DURATION_TOLERANCE = 0.051  # Seconds: a duration rounded to one decimal passes.
_CHUNK = 256

Problem = tuple[str, str]


@dataclass
class DataCheck:
    """Checks manifests, adding to ``result``, whose minimum and sample rate it judges by.

    CTC targets are checked when both ``tokenize`` and ``count_frames`` are given. Without
    ``read_audio``, the declared durations stand in for the audio.
    """

    result: Result
    replacements: Mapping[str, Any]
    tokenize: Callable[[str], Sequence[Any]] | None = None
    count_frames: Callable[[int], int] | None = None
    audio_key: str | None = None
    text_key: str | None = None
    read_audio: bool = True
    jobs: int = 2

    def run(self, path: str) -> None:
        """Check one manifest."""
        manifest = read_manifest(path, self.replacements)
        self._check_entries(manifest)
        format, first = manifest.format, manifest.entries[0]
        del manifest  # Stock's loader is about to hold as much again.
        self._try_stock_loader(path, format, first)

    def _check_entries(self, manifest: Manifest) -> None:
        columns = {name for entry in manifest.entries for name in entry.fields}

        def column(names: Sequence[str], remedy: str | None) -> str | None:
            name = next((name.lower() for name in names if name.lower() in columns), None)
            if name is None and remedy:
                raise CheckError(
                    f"{manifest.path} has no column {' or '.join(names)}, only {sorted(columns)}. "
                    f"{remedy}"
                )
            return name

        text_key = column(
            [self.text_key] if self.text_key else TEXT_COLUMNS,
            "Name it with --text-column." if self.text_key or self.tokenize else None,
        )
        length_key = column(LENGTH_COLUMNS, None if self.read_audio else "--no-audio needs one.")
        infos: Iterator[AudioInfo | Problem]
        if self.read_audio:
            names = [self.audio_key] if self.audio_key else AUDIO_COLUMNS
            infos = self._read_headers(manifest, column(names, "Name it with --audio-column."))
        else:
            infos = (self._as_declared(entry, length_key) for entry in manifest.entries)

        seen = set()
        for entry, info in zip(manifest.entries, infos, strict=True):
            problems = [*self._judge(entry, info, length_key, text_key)]
            if entry.id in seen:
                problems.append(("duplicate_id", f"{manifest.where(entry)} repeats this ID."))
            seen.add(entry.id)
            self.result.findings += [Finding(k, entry.id, m, manifest.path) for k, m in problems]
        self.result.num_utterances += len(manifest.entries)

    def _read_headers(self, manifest: Manifest, key: str | None) -> Iterator[AudioInfo | Problem]:
        def read(start: int) -> list[AudioInfo | Problem]:
            return [_read_header(entry, key) for entry in manifest.entries[start : start + _CHUNK]]

        total = len(manifest.entries)
        pool = ThreadPoolExecutor(self.jobs)
        try:
            with tqdm(total=total, desc="Reading audio", unit=" files", delay=0.5) as bar:
                for infos in pool.map(read, range(0, total, _CHUNK)):
                    bar.update(len(infos))
                    yield from infos
        finally:
            pool.shutdown(cancel_futures=True)

    def _as_declared(self, entry: Entry, key: str | None) -> AudioInfo | Problem:
        seconds = entry.fields.get(key or "", math.nan)
        if not 0 <= seconds * self.result.sample_rate < math.inf:
            return "duration_mismatch", f"The declared duration is {seconds}."
        return AudioInfo(round(seconds * self.result.sample_rate), self.result.sample_rate, 1)

    def _judge(
        self, entry: Entry, info: AudioInfo | Problem, length_key: str | None, text_key: str | None
    ) -> Iterator[Problem]:
        value = entry.fields.get(text_key or "")
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        has_text = value is not None and bool(text.strip())
        if text_key and not has_text:
            yield "empty_text", f"The transcript ({text_key}) is empty."
        if not isinstance(info, AudioInfo):
            yield info
            return

        rate, needed = self.result.sample_rate, self.result.min_samples
        seconds = info.num_samples / info.sample_rate
        resampled = -(-info.num_samples * rate // info.sample_rate)
        self.result.durations.append(seconds)
        if info.sample_rate != rate:
            yield "sample_rate", f"Recorded at {info.sample_rate} Hz; the model expects {rate} Hz."
        if info.channels != 1:
            yield "channels", f"Has {info.channels} channels; the model expects 1."
        if self.read_audio and (mismatch := _mismatch(entry, info, length_key)):
            yield "duration_mismatch", mismatch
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
            if frames < (wanted := frames_needed(tokens)):
                yield (
                    "ctc_infeasible",
                    f"Gives {frames} frames, but CTC needs {wanted} for "
                    f"{len(tokens)} tokens and {wanted - len(tokens)} repeated.",
                )

    def _try_stock_loader(self, path: str, format: str, first: Entry) -> None:
        load = DynamicItemDataset.from_csv if format == "csv" else DynamicItemDataset.from_json
        try:
            theirs = load(path, dict(self.replacements)).data.get(first.id, {})
        except Exception as error:
            remedy = "UTF-8 JSON without a byte-order mark"
            if format == "csv":
                remedy = "comma-separated UTF-8 without a byte-order mark, its header on line 1"
            message = (
                f"SpeechBrain's own loader refuses {path} ({describe(error)[:200]}). It wants "
                f"{remedy}; or load it with robust_sb.corpus.manifest.load_dataset."
            )
            self.result.findings.append(Finding("stock_loader", None, message, path))
            return
        for name in (*AUDIO_COLUMNS, *LENGTH_COLUMNS, *TEXT_COLUMNS):
            if name in first.fields and name not in theirs:
                self.result.notes.append(
                    f"SpeechBrain's own loader finds no column spelled {name!r} in {path}."
                )
            elif name in AUDIO_COLUMNS and theirs.get(name) != first.fields.get(name):
                self.result.notes.append(
                    f"SpeechBrain's own loader reads {path}'s first {name} as {theirs[name]!r}."
                )


def _read_header(entry: Entry, key: str | None) -> AudioInfo | Problem:
    if not key or not entry.fields.get(key):
        return "missing_file", f"The audio path ({key}) is empty."
    try:
        return audio_info(audio_source(entry.fields, key))
    except FileNotFoundError as error:
        return "missing_file", str(error)
    except (AudioError, OSError) as error:
        return "unreadable", str(error)


def _mismatch(entry: Entry, info: AudioInfo, length_key: str | None) -> str | None:
    real = info.num_samples / info.sample_rate
    declared = entry.fields.get(length_key or "")
    if declared is None:
        if entry.fields.get("stop") is None:
            return None
        declared = (entry.fields["stop"] - (entry.fields.get("start") or 0)) / info.sample_rate
    if abs(declared - real) <= DURATION_TOLERANCE:
        return None
    message = f"Declared as {declared:g} s, but the audio lasts {real:.3f} s."
    for unit, factor in (("samples", info.sample_rate), ("milliseconds", 1000)):
        if math.isclose(declared / factor, real, rel_tol=0.02):
            return f"{message} The number seems to count {unit}."
    return message

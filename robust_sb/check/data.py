"""Hold each utterance of a manifest against what the model needs."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from speechbrain.dataio.dataset import DynamicItemDataset
from tqdm import tqdm

from robust_sb.check.report import CheckError, Finding, Result
from robust_sb.core.ctc import frames_needed
from robust_sb.core.diagnosis import brief
from robust_sb.core.filtering import as_number
from robust_sb.corpus.audio import AudioInfo, AudioSurvey, resampled_length, survey_audio
from robust_sb.corpus.entries import (
    AUDIO_COLUMNS,
    AUDIO_SUFFIXES,
    LENGTH_COLUMNS,
    TEXT_COLUMNS,
    Entry,
    Manifest,
)
from robust_sb.corpus.errors import AudioError, shorten
from robust_sb.corpus.manifest import read_manifest
from robust_sb.corpus.sources import DURATION_TOLERANCE, Segment, Source, audio_source

_CHUNK = 256
_WANTS = {
    "csv": "comma-separated UTF-8 without a byte-order mark, its header on line 1",
    "json": "UTF-8 JSON without a byte-order mark",
    "nemo": "one JSON object from IDs to fields, not NeMo's JSON lines",
}
Problem = tuple[str, str]

_NAME = re.compile(r"\{(\w+)\}")
_ALREADY_CUT = "their files are as long as their segments, and were taken as already cut out"
_FILE_DURATION = "the duration is their whole file's, not their segment's"


@dataclass(slots=True)
class Recording:
    """An utterance's size, or None if it could not be read. ``remarks`` are not faults."""

    info: AudioInfo | None = None
    problems: list[Problem] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass
class AudioReader:
    """Reads the audio in the column ``key``, or at the path that ``template`` spells out.

    The files in the columns ``others``, such as a separation's sources, only have to be readable.
    """

    key: str
    template: str | None
    replacements: Mapping[str, Any]
    others: Sequence[str]
    length_key: str | None
    decode: bool

    def __call__(self, name: str, fields: Mapping[str, Any]) -> Recording:
        recording = Recording()
        source = self._source(name, fields)
        if source is None:
            recording.problems.append(("missing_file", f"The audio path ({self.key}) is empty."))
        elif survey := self._survey(source, recording):
            recording.info = survey.info
            if isinstance(source, Mapping) and "files" in source:  # An array is meant to have many.
                recording.info = survey.info._replace(channels=1)
            if survey.already_cut:
                recording.remarks.append(_ALREADY_CUT)
            declared = declared_seconds(fields, self.key, self.length_key)
            _compare_durations(declared, source, survey, recording)
        for key in self.others:
            value = fields.get(key)
            if isinstance(value, Mapping) or os.path.splitext(str(value))[1][1:2].isalpha():
                self._survey(audio_source(fields, key), recording, f"{key}: ")
        return recording

    def _source(self, name: str, fields: Mapping[str, Any]) -> Source | None:
        if self.template is None:
            return audio_source(fields, self.key) if fields.get(self.key) else None

        def fill(match: re.Match[str]) -> str:
            value = {"id": name, **fields}.get(match[1].lower(), self.replacements.get(match[1]))
            if value is None:
                raise CheckError(
                    f"--audio-path has {match[0]}, but {name!r} has only {list(fields)}. Name a "
                    f"column, or pass --replace {match[1]}=VALUE."
                )
            return str(value)

        source = audio_source({**fields, self.key: _NAME.sub(fill, self.template)}, self.key)
        # Recipes that build a path for each row have a clip for each row.
        return {**source, "may_be_cut": True} if isinstance(source, Mapping) else source

    def _survey(self, source: Source, recording: Recording, label: str = "") -> AudioSurvey | None:
        try:
            survey = survey_audio(source, self.decode)
        except (AudioError, OSError) as error:
            kind = "missing_file" if isinstance(error, FileNotFoundError) else "unreadable"
            recording.problems.append((kind, f"{label}{error}"))
            return None
        if survey.missing_samples:
            message = f"{survey.missing_samples} samples do not decode. Replace the file."
            recording.problems.append(("unreadable", label + message))
        if survey.bad_samples:
            recording.problems.append(("bad_samples", f"{label}{survey.bad_samples}."))
        return survey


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
        reader = AudioReader(
            key, self.audio_path, self.replacements, others, length_key, self.decode
        )
        return self._read_all(entries, reader)

    def _read_all(self, entries: list[Entry], reader: AudioReader) -> Iterator[Recording]:
        def read(start: int) -> list[Recording]:
            return [reader(entry.id, entry.fields) for entry in entries[start : start + _CHUNK]]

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


def try_stock_loader(
    result: Result, path: str, format: str, first: Entry, replacements: Mapping[str, Any]
) -> None:
    """Add a finding if it refuses the file, and a note where it reads ``first`` in another way."""
    load = DynamicItemDataset.from_csv if format == "csv" else DynamicItemDataset.from_json
    try:
        theirs = load(path, dict(replacements)).data.get(first.id, {})
    except Exception as error:
        message = (
            f"SpeechBrain's own loader refuses {path} ({brief(error)}). It wants "
            f"{_WANTS[format]}; or load it with robust_sb.corpus.manifest.load_dataset."
        )
        result.findings.append(Finding("stock_loader", None, message, path))
        return
    for name in (*AUDIO_COLUMNS, *LENGTH_COLUMNS, *TEXT_COLUMNS):
        if name in first.fields and name not in theirs:
            note = f"finds no column spelled {name!r} in {path}"
        elif name in AUDIO_COLUMNS and theirs.get(name) != first.fields.get(name):
            note = f"reads {path}'s first {name} as {theirs[name]!r}"
        else:
            continue
        result.notes.append(shorten(f"SpeechBrain's own loader {note}."))


def declared_seconds(fields: Mapping[str, Any], key: str, length_key: str | None) -> float | None:
    """The entry's duration, which AMI writes inside the audio field ``key``."""
    if length_key and length_key in fields:
        return fields[length_key]
    source = fields.get(key)
    if isinstance(source, Mapping) and "duration" in source:
        return as_number(source["duration"])
    return None


def _compare_durations(
    declared: float | None, source: Source, survey: AudioSurvey, recording: Recording
) -> None:
    count, rate, _ = survey.info
    real = count / rate
    if declared is not None and abs(declared - real) <= DURATION_TOLERANCE:
        return
    start, stop = Segment.of(source).samples(rate)
    if stop is not None:
        if declared is not None and abs(declared - survey.file_seconds) <= DURATION_TOLERANCE:
            recording.remarks.append(_FILE_DURATION)  # As VoxCeleb's chunks have it.
            declared = None
        if declared is None:
            declared = (stop - start) / rate
    if declared is None or abs(declared - real) <= DURATION_TOLERANCE:
        return
    message = f"Declared as {declared:g} s, but the audio lasts {real:.3f} s."
    for unit, factor in (("samples", rate), ("milliseconds", 1000)):
        if math.isclose(declared / factor, real, rel_tol=0.02):
            message += f" The number seems to count {unit}."
            break
    recording.problems.append(("duration_mismatch", message))

"""Open the audio of one manifest entry, and hold it against what the entry declares."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from robust_sb.check.result import CheckError
from robust_sb.corpus.audio import AudioInfo, AudioSurvey, survey_audio
from robust_sb.corpus.declared import as_number
from robust_sb.corpus.errors import AudioError
from robust_sb.corpus.sources import DURATION_TOLERANCE, Segment, Source, audio_source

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
class Listener:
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

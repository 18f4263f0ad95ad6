"""Decide whether a manifest's segment columns count samples or seconds.

SpeechBrain's recipes write both under the same names: ``start,stop`` is samples in VoxCeleb and
seconds in MEDIA. The first of these that applies settles it, for the whole file:

1. Most spans equal their row's duration: seconds. Most are 1,000 times that or more: samples.
2. A value has a fraction: seconds.
3. A value is 1,000 or more: samples.
4. The columns are ``start`` and perhaps ``stop``, with no decimal mark: samples, as in SpeechBrain.

Any other file, such as one whose only start is ``3.0``, is refused until the unit is given.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from robust_sb.corpus.entries import MAYBE_THOUSANDS, Entry, Manifest, ambiguous, read_numbers
from robust_sb.corpus.errors import ManifestError
from robust_sb.corpus.sources import DURATION_TOLERANCE, TIME_COLUMNS, Seconds

UNITS = ("samples", "seconds")

_MANY = 1000  # More seconds than an utterance lasts, and fewer samples than a second has.
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
_REMEDY = "Say which with segment_unit='seconds' or 'samples' (--segment-unit in robust-sb check)."


class _Bound(NamedTuple):
    entry: Entry
    column: str
    number: float

    @property
    def written(self) -> Any:
        return self.entry.fields[self.column]

    def at(self, manifest: Manifest) -> str:
        return f"{manifest.where(self.entry)}: {self.column} is {self.written!r}"


def settle_segments(manifest: Manifest, unit: str | None = None) -> None:
    """Make ``start`` and ``stop`` integers or ``Seconds``, in place.

    ``end`` and the columns whose names say "time" keep their type, and lose only a decimal comma.
    """
    if unit not in (None, *UNITS):
        raise ValueError(f"segment_unit must be 'samples' or 'seconds', not {unit!r}.")
    columns = set[str]().union(*(entry.fields for entry in manifest.entries))
    for column in columns.intersection(TIME_COLUMNS):
        entries = _filled(manifest.entries, column)
        if any(_DECIMAL_COMMA.fullmatch(str(entry.fields[column])) for entry in entries):
            for bound in _read(manifest, entries, column):
                bound.entry.fields[column] = str(bound.number)
    if "channel" in columns:
        _note_channels(manifest)
    if columns.isdisjoint(("start", "stop")):
        return
    last = "stop" if "stop" in columns else "end"
    starts = _read(manifest, _filled(manifest.entries, "start"), "start")
    stops = _read(manifest, _filled(manifest.entries, last), last)
    unit = unit or _unit(manifest, starts, stops)
    for bound in starts + stops:
        if unit == "samples" and not _is_count(bound):
            raise ManifestError(
                f"{bound.at(manifest)}. Give samples as a whole number, with no thousands mark."
            )
        value = Seconds(bound.number) if unit == "seconds" else int(bound.number)
        if bound.column != "end":
            bound.entry.fields[bound.column] = value
        elif "," in str(bound.written):
            bound.entry.fields["end"] = str(value)
        if bound.column == "end" and bound.entry.fields.get("start") in (None, ""):
            bound.entry.fields["start"] = type(value)(0)  # The type of start holds the unit.
    for entry in manifest.entries:
        for column in ("start", "stop"):
            if entry.fields.get(column) == "":
                entry.fields[column] = None


def _filled(entries: list[Entry], column: str) -> list[Entry]:
    return [entry for entry in entries if entry.fields.get(column) not in (None, "")]


def _read(manifest: Manifest, entries: list[Entry], column: str) -> list[_Bound]:
    numbers = read_numbers(manifest, entries, column, "Give it in samples or in seconds.")
    return [_Bound(entry, column, number) for entry, number in zip(entries, numbers, strict=True)]


def _is_count(bound: _Bound) -> bool:
    return bound.number.is_integer() and not MAYBE_THOUSANDS.fullmatch(str(bound.written))


def _unit(manifest: Manifest, starts: list[_Bound], stops: list[_Bound]) -> str:
    bounds = starts + stops
    has_end = bool(stops) and stops[0].column == "end"
    pairs = list(_spans_and_durations(starts, stops))

    def mostly(holds: Iterator[bool]) -> bool:
        return 2 * sum(holds) > len(pairs)

    if mostly(span < _MANY and abs(span - d) <= DURATION_TOLERANCE for span, d in pairs):
        return "seconds"
    if has_end and mostly(math.isclose(span, 1000 * d, rel_tol=0.02) for span, d in pairs):
        raise ManifestError(
            f"{stops[0].at(manifest)}, which seems to count milliseconds. Give start and end in "
            "seconds or in samples."
        )
    if mostly(span >= _MANY * d for span, d in pairs):
        return "samples"
    marked = [bound for bound in bounds if not str(bound.written).lstrip("-").isdigit()]
    # Where commas mark decimals, 16.000 may be sixteen thousand.
    doubtful = (MAYBE_THOUSANDS.fullmatch(str(bound.written)) for bound in marked)
    if manifest.delimiter == ";" and marked and all(doubtful):
        raise ambiguous(manifest, marked[0].entry, marked[0].column)
    if not all(bound.number.is_integer() for bound in marked):
        return "seconds"
    largest = max(bounds, key=lambda bound: bound.number, default=None)
    if largest is None or largest.number <= 0:  # Zero is the same in both.
        return "seconds" if marked else "samples"
    if largest.number < _MANY and (marked or has_end):
        raise ManifestError(f"{largest.at(manifest)}, which could be seconds or samples. {_REMEDY}")
    if largest.number < _MANY or (marked and not stops):
        manifest.notes.append(
            f"{largest.at(manifest)}, which was read as samples but could be seconds. {_REMEDY}"
        )
    return "samples"


def _spans_and_durations(
    starts: list[_Bound], stops: list[_Bound]
) -> Iterator[tuple[float, float]]:
    start_of = {id(bound.entry): bound.number for bound in starts}
    for entry, _, stop in stops:
        span = stop - start_of.get(id(entry), 0)
        duration = entry.fields.get("duration", entry.fields.get("length", 0))
        if span > 0 and duration > 0:
            yield span, duration


def _note_channels(manifest: Manifest) -> None:
    channels = {str(entry.fields.get("channel")) for entry in manifest.entries}
    if "1" in channels and "0" not in channels:
        manifest.notes.append(
            f"{manifest.path}: channels count from 0, so channel 1 is a stereo file's second. If "
            "it is meant as the first, call the channels A and B."
        )

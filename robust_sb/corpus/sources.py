"""Which samples of which files an utterance is."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from robust_sb.core.filtering import as_number
from robust_sb.corpus.decoding import AudioFile
from robust_sb.corpus.errors import AudioError

Source = str | os.PathLike[str] | Mapping[str, Any]

DURATION_TOLERANCE = 0.051  # Seconds: a duration rounded to one decimal passes.
TIME_COLUMNS = ("begin_time", "start_time", "end_time")


class Seconds(float):
    """A segment's bound as a time. Any other number counts samples."""

    __slots__ = ()


def audio_source(entry: Mapping[str, Any], key: str = "wav") -> Source:
    """The source that a manifest entry names, joined with its segment and ``channel`` columns.

    The segment is ``start`` with ``stop`` or ``end``; or a ``start`` in ``Seconds`` with
    ``duration``; or ``begin_time`` or ``start_time`` with ``end_time``. Corpora with an ``end`` or
    ``end_time`` often ship the clips, and their times tell where those were cut from. So there, a
    file that is just as long as its segment is that segment.

    >>> audio_source({"wav": "talk.wav", "start": 800, "stop": 1600})
    {'file': 'talk.wav', 'start': 800, 'stop': 1600}
    >>> audio_source({"wav": "call.sph", "start": Seconds(3), "duration": 0.5, "channel": "B"})
    {'file': 'call.sph', 'start': 3.0, 'stop': 3.5, 'channel': 'B'}
    """
    source = entry[key]
    if isinstance(source, Mapping):
        return source
    parts = _bounds(entry)
    if _channel_index(entry.get("channel")) is not None:
        parts["channel"] = entry["channel"]
    return {"file": source, **parts} if parts else source


class Segment(NamedTuple):
    """A validated ``Source``. Its bounds are ``Seconds``, or whole numbers of samples."""

    files: list[str | os.PathLike[str]]
    start: float = 0
    stop: float | None = None
    channel: int | None = None
    may_be_cut: bool = False

    @classmethod
    def of(cls, source: Source) -> "Segment":
        """Raise ``AudioError`` for a source that makes no sense whatever its files hold."""
        if isinstance(source, str | os.PathLike):
            return cls([source])
        parts = source if isinstance(source, Mapping) else {}
        files = parts.get("file", parts.get("files"))
        files = files if isinstance(files, list) else [files]
        if not files or not all(isinstance(path, str | os.PathLike) for path in files):
            raise AudioError(f"{source!r} names no audio file. Give a path, or a dict with 'file'.")
        start = _bound(files[0], "start", parts.get("start")) or 0
        to_the_end = as_number(parts.get("stop")) == -1
        stop = None if to_the_end else _bound(files[0], "stop", parts.get("stop"))
        if stop is not None and type(stop) is type(start) and stop < start:
            raise AudioError(
                f"The segment of {files[0]} stops at {stop}, before its start {start}."
            )
        channel = _channel_index(parts.get("channel"))
        if channel is None and parts.get("channel") is not None:
            raise AudioError(
                f"The segment of {files[0]} has channel={parts['channel']!r}. Give A or B, or a "
                "number from 0 up."
            )
        return cls(files, start, stop, channel, bool(parts.get("may_be_cut")))

    def samples(self, rate: int) -> tuple[int, int | None]:
        """The bounds as samples at this rate."""
        return _samples(self.start, rate), None if self.stop is None else _samples(self.stop, rate)

    def span(self, file: AudioFile) -> tuple[int, int | None]:
        """The samples to read from ``file``."""
        if self.is_whole(file):
            return 0, None
        start, stop = self.samples(file.sample_rate)
        return start, None if stop is None else max(start, stop)

    def is_whole(self, file: AudioFile) -> bool:
        """Whether ``file`` is this segment, already cut out of a longer recording."""
        if not self.may_be_cut:
            return False
        start, stop = self.samples(file.sample_rate)
        slack = DURATION_TOLERANCE * file.sample_rate
        if stop is None or start <= slack or file.promised(start, stop) == stop - start:
            return False
        return abs(stop - start - file.promised(0, None)) <= slack

    def channel_of(self, channels: int) -> int | None:
        """The channel to take, or None for all. A mono file has been split off already."""
        if self.channel is None or channels == 1:
            return None
        if self.channel >= channels:
            raise AudioError(
                f"{self.files[0]} has {channels} channels, so none is number {self.channel}. "
                "Count them from 0, or call them A and B."
            )
        return self.channel


def _bounds(entry: Mapping[str, Any]) -> dict[str, Any]:
    start, stop, end = entry.get("start"), entry.get("stop"), entry.get("end")
    if start is None and stop is None:
        end = entry.get("end_time")
        begin = entry.get("begin_time", None if end is None else entry.get("start_time"))
        if begin is None or begin == end == "":
            return {}
        start = _time(begin or 0)
    if stop is None and end not in (None, ""):
        stop = _time(end) if isinstance(start, Seconds) else end
        return {"start": start, "stop": stop, "may_be_cut": isinstance(start, Seconds)}
    if stop is None and isinstance(start, Seconds) and "duration" in entry:
        stop = Seconds(start + as_number(entry["duration"]))
    return {name: bound for name, bound in (("start", start), ("stop", stop)) if bound is not None}


def _time(value: object) -> Any:
    """``value`` as ``Seconds``. What is no number is left for ``Segment`` to refuse."""
    return value if math.isnan(number := as_number(value)) else Seconds(number)


def _bound(path: Any, name: str, value: object) -> float | None:
    if value is None or value == "":
        return None
    number = as_number(value)
    if 0 <= number < 2**53:
        if isinstance(value, Seconds):
            return value
        if number.is_integer():
            return int(number)
    raise AudioError(
        f"The segment of {path} has {name}={value!r}. Give a count of samples from 0 up, or a "
        "time in seconds in a manifest's column."
    )


def _samples(bound: float, rate: int) -> int:
    return round(bound * rate) if isinstance(bound, Seconds) else int(bound)


def _channel_index(value: object) -> int | None:
    """A channel's number from 0, or None if the value is something else, such as a broadcaster."""
    if isinstance(value, str) and value.upper() in ("A", "B"):
        return "AB".index(value.upper())
    number = as_number(value)
    return int(number) if number >= 0 and number.is_integer() else None

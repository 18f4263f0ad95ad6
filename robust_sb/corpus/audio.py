"""Reading audio: a header alone, or the samples as mono at a chosen rate."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
import torch
from torch import Tensor
from torchaudio.functional import resample

Source = str | os.PathLike[str] | Mapping[str, Any]

# Floats scaled like 32-bit integers pass, with room for gain; a power spectrum is still finite.
_LOUDEST = 2.0**36


class AudioError(ValueError):
    """A file is not audio that can be read, or a segment of it makes no sense."""


class AudioInfo(NamedTuple):
    """The size of a file, or of the part of a segment that lies inside its file."""

    num_samples: int
    sample_rate: int
    channels: int


def load_audio(source: Source, sample_rate: int) -> Tensor:
    """Read a file or a segment as a 1-D float tensor, downmixed and resampled.

    Arguments
    ---------
    source : path or dict
        A dict has ``file`` and may have ``start`` and ``stop``, in samples at the file's own rate.
        Without ``stop`` it runs to the file's end; ``start == stop`` is empty.
    sample_rate : int
        The rate of the result, in Hz.
    """
    with _open(source) as (file, start, count):
        if count == 0:
            return torch.zeros(0)
        if start:
            file.seek(start)
        signal = torch.from_numpy(file.read(count, dtype="float32", always_2d=True)).mean(dim=1)
        if file.samplerate == sample_rate or len(signal) == 0:
            return signal
        return resample(signal, file.samplerate, sample_rate)


def audio_info(source: Source) -> AudioInfo:
    """Measure what ``load_audio`` would read, before any downmixing and resampling.

    WAV and the like need only their header. An MP3 header's count can be an estimate and a FLAC
    file can be cut short, so the first is decoded and the second has its last sample read.
    """
    with _open(source) as (file, start, count):
        if count and file.format == "MP3":
            file.seek(start)
            count = len(file.read(count, dtype="int16"))
        elif count and file.format == "FLAC":
            file.seek(start + count - 1)
            file.read(1)
        return AudioInfo(count, file.samplerate, file.channels)


def bad_samples(signal: Tensor) -> str | None:
    """Say why no recording holds these samples, or return ``None`` if one could.

    >>> bad_samples(torch.tensor([0.5, float("nan")]))
    '1 of 2 samples are NaN or infinite'
    >>> bad_samples(torch.tensor([0.5, -1e29]))
    'samples reach 1e+29, far beyond the scale of any audio'
    >>> bad_samples(torch.tensor([-(2.0**31), 32767.0])) is None
    True
    """
    if signal.numel() == 0 or not signal.is_floating_point():
        return None
    peak = signal.detach().abs().max().item()
    if not math.isfinite(peak):
        return f"{int((~signal.isfinite()).sum())} of {signal.numel()} samples are NaN or infinite"
    if peak > _LOUDEST:
        return f"samples reach {peak:.3g}, far beyond the scale of any audio"
    return None


def audio_source(entry: Mapping[str, Any], key: str = "wav") -> Source:
    """The source that a manifest entry names, joined with its ``start`` and ``stop`` columns.

    >>> audio_source({"wav": "talk.wav", "start": 800, "stop": 1600})
    {'file': 'talk.wav', 'start': 800, 'stop': 1600}
    """
    source = entry[key]
    bounds = {name: entry[name] for name in ("start", "stop") if entry.get(name) is not None}
    return {"file": source, **bounds} if bounds and not isinstance(source, Mapping) else source


@contextmanager
def _open(source: Source) -> Iterator[tuple[soundfile.SoundFile, int, int]]:
    """Yield the open file, the first sample wanted, and how many of those wanted it holds."""
    segment: Mapping[str, Any] = source if isinstance(source, Mapping) else {"file": source}
    path = segment.get("file")
    if not isinstance(path, str | os.PathLike):
        raise AudioError(f"{source!r} names no audio file. Give a path, or a dict with 'file'.")
    start, stop = _bound(segment, "start") or 0, _bound(segment, "stop")
    if stop is not None and stop < start:
        raise AudioError(f"The segment of {path} stops at sample {stop}, before its start {start}.")
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no audio file at '{path}'.")
    if not Path(path).is_file():
        raise AudioError(f"{path} is not a regular file.")
    try:
        with soundfile.SoundFile(path) as file:
            end = file.frames if stop is None else min(stop, file.frames)
            yield file, start, max(end - start, 0)
    except (soundfile.SoundFileError, TypeError, UnicodeError) as error:  # TypeError: raw PCM
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise AudioError(
            f"Cannot read {path} as audio ({cause}). Replace it, or convert it to WAV or FLAC."
        ) from error


def _bound(segment: Mapping[str, Any], name: str) -> int | None:
    value = segment.get(name)
    if value is None or value == "":
        return None
    try:
        if float(value).is_integer() and float(value) >= 0:
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise AudioError(
        f"The segment of {segment['file']} has {name}={value!r}. Give a count of samples from 0 up."
    )

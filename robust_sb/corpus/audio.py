"""Reading audio: its size alone, or its samples as mono at a chosen rate."""

import math
from typing import NamedTuple

import numpy as np
import soxr
import torch
import torchaudio.functional
from torch import Tensor

from robust_sb.corpus.decoding import open_audio
from robust_sb.corpus.errors import AudioError
from robust_sb.corpus.sources import Segment, Source, audio_source

__all__ = ["AudioError", "AudioInfo", "audio_info", "audio_source", "bad_samples", "load_audio"]

# Floats scaled like 32-bit integers pass, with room for gain; a power spectrum is still finite.
_LOUDEST = 2.0**36
_LARGEST_TABLE = 2**20


class AudioInfo(NamedTuple):
    """The size of a file, or of the part of a segment that lies inside its file."""

    num_samples: int
    sample_rate: int
    channels: int


class AudioSurvey(NamedTuple):
    """A segment's size and its whole file's, and what decoding it showed."""

    info: AudioInfo
    file_seconds: float
    already_cut: bool
    missing_samples: int = 0
    bad_samples: str | None = None


def load_audio(source: Source, sample_rate: int) -> Tensor:
    """Read a file or a segment as a 1-D float tensor, downmixed and resampled.

    Arguments
    ---------
    source : path or dict
        A dict has ``file``, or ``files`` for one recording's microphones. It may have ``start`` and
        ``stop``, in samples at the file's own rate or as ``Seconds``. Without ``stop``, or with -1,
        it runs to the file's end; ``start == stop`` is empty. ``channel`` picks one, as ``"A"`` or
        ``"B"`` or counting from 0.
    sample_rate : int
        The rate of the result, in Hz.
    """
    segment = Segment.of(source)
    parts, sizes = [], []
    for path in segment.files:
        with open_audio(path) as file:
            parts.append(file.read(*segment.span(file)))
            sizes.append(AudioInfo(len(parts[-1]), file.sample_rate, file.channels))
    info = _joined(segment, sizes)
    samples = torch.from_numpy(parts[0] if len(parts) == 1 else np.hstack(parts))
    channel = segment.channel_of(samples.size(1))
    signal = samples.mean(dim=1) if channel is None else samples[:, channel].contiguous()
    return resample(signal, info.sample_rate, sample_rate)


def audio_info(source: Source) -> AudioInfo:
    """Measure what ``load_audio`` would read, before any downmixing and resampling.

    WAV and the like need only their header. An MP3 header's count can be an estimate and a FLAC
    file can be cut short, so the first is decoded and the second has its last sample read.
    """
    return survey_audio(source).info


def survey_audio(source: Source, decode: bool = False) -> AudioSurvey:
    """``audio_info`` and more. With ``decode``, every sample is looked at, a block at a time."""
    segment = Segment.of(source)
    sizes, missing, bad = [], 0, None
    for path in segment.files:
        with open_audio(path) as file:
            start, stop = segment.span(file)
            if decode:
                count = 0
                for block in file.blocks(start, stop):
                    count += len(block)
                    bad = bad or bad_samples(torch.from_numpy(block))
                missing += file.promised(start, stop) - count
            else:
                count = file.count(start, stop)
            sizes.append(AudioInfo(count, file.sample_rate, file.channels))
            whole, is_cut = file.length / file.sample_rate, segment.is_whole(file)
    return AudioSurvey(_joined(segment, sizes), whole, is_cut, missing, bad)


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


def _joined(segment: Segment, sizes: list[AudioInfo]) -> AudioInfo:
    """The size of the segment's files side by side, or of the channel that it picks."""
    count, rate, _ = sizes[0]
    for path, size in zip(segment.files, sizes, strict=True):
        if size[:2] != (count, rate):
            raise AudioError(
                f"{segment.files[0]} gives {count} samples at {rate} Hz, but {path} gives "
                f"{size.num_samples} at {size.sample_rate} Hz. One recording's files must agree."
            )
    channels = sum(size.channels for size in sizes)
    return AudioInfo(count, rate, channels if segment.channel_of(channels) is None else 1)


def resample(signal: Tensor, rate: int, new_rate: int) -> Tensor:
    """Resample a 1-D float32 signal.

    SpeechBrain's recipes use torchaudio's filter, and models learn its images and its roll-off:
    from 8 to 16 kHz, soxr's differs by 16 dB in one mel band. But its table grows with the product
    of the reduced rates, so it serves the usual ones, and soxr serves those such as 11,127 Hz.
    """
    if rate == new_rate or len(signal) == 0:
        return signal
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 <= _LARGEST_TABLE:
        return torchaudio.functional.resample(signal, rate, new_rate)
    size = resampled_length(len(signal), rate, new_rate)
    output = soxr.resample(np.pad(signal.numpy(), (0, rate // new_rate + 2)), rate, new_rate)
    return torch.from_numpy(np.pad(output[:size], (0, max(size - len(output), 0))))


def resampled_length(num_samples: int, rate: int, new_rate: int) -> int:
    """The length of ``resample``'s result. Like torchaudio, it rounds to float32 and then up.

    >>> resampled_length(100, 44100, 16000)
    37
    """
    if rate == new_rate:
        return num_samples
    return math.ceil(np.float32(num_samples * new_rate / rate))

"""Read a recording as a stream: whole if it is short, and else in windows that end in pauses."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch import Tensor

from robust_sb.corpus.audio import AudioError, audio_info, bad_samples, resample
from robust_sb.corpus.decoding import open_audio
from robust_sb.corpus.sources import Segment

logger = logging.getLogger(__name__)

LONGEST_PASS = 30  # Seconds. This is Whisper's window, and more than most models are trained on.
_PAUSE = 0.2  # Seconds over which the loudness is taken.


class Clip(NamedTuple):
    """Samples, of which those from ``start`` to ``stop`` are its own. The rest is context."""

    samples: Tensor
    start: int
    stop: int


def has_audio(path: str) -> bool:
    with suppress(AudioError), _opened(path):
        return True
    return False


def measure(segment: Segment) -> tuple[float, int]:
    """The seconds that a header promises, which may be wrong, and the number of channels."""
    if not _is_a_whole_file(segment):
        info = audio_info(segment._replace(channel=None)._asdict())
        return info.num_samples / info.sample_rate, info.channels
    with _opened(segment.files[0]) as file:
        return (file.duration or 0) / av.time_base, file.streams.audio[0].channels


def clips_of(segment: Segment, rate: int, window: float, context: float) -> Iterator[Clip]:
    """One clip for up to ``LONGEST_PASS`` seconds. Else windows, with ``context`` on each side."""
    held, own_rate, start, limit = [torch.zeros(0)], rate, 0, float(LONGEST_PASS)
    blocks = _decoded(segment.files[0]) if _is_a_whole_file(segment) else _of_segment(segment)

    def clip(samples: Tensor, stop: int) -> Clip:
        scale, samples = rate / own_rate, resample(samples, own_rate, rate)
        return Clip(samples, round(start * scale), min(int(np.ceil(stop * scale)), len(samples)))

    for block, own_rate in blocks:
        held.append(_mono(torch.from_numpy(block), segment))
        while sum(map(len, held)) > limit * own_rate:
            samples, size, margin = (
                torch.cat(held),
                int(window * own_rate),
                round(context * own_rate),
            )
            cut = _quietest(samples, own_rate, size // 2, size - margin)
            yield clip(samples[: cut + margin], cut)
            held, start, limit = [samples[cut - margin :]], margin, window
    yield clip(samples := torch.cat(held), len(samples))


def _is_a_whole_file(segment: Segment) -> bool:
    return len(segment.files) == 1 and not segment.start and segment.stop is None


@contextmanager
def _opened(path: Any) -> Iterator[Any]:
    if not os.path.isfile(path):
        raise AudioError(f"There is no audio file at '{path}' that can be read.")
    try:
        # A name such as "http:x" stays a name, and a playlist opens no connection.
        options = {"protocol_whitelist": "file"}
        with av.open(f"file:{os.fspath(path)}", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio or not file.streams.audio[0].codec_context:
                raise AudioError(f"{path} has no sound track that FFmpeg can decode.")
            yield file
    except av.FFmpegError as error:
        raise AudioError(f"Cannot read {path} as audio ({error.strerror}). Replace it.") from error


def _decoded(path: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Seconds of a file as ``[time, channels]``, with their rate, which is that of its start."""
    fifo, form, rejected = av.AudioFifo(), None, 0.0
    with _opened(path) as file:
        stream = file.streams.audio[0]
        layout, rate, end = stream.layout, stream.rate, 0.0
        for packet in file.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # Also for the tag between two files that were joined.
                frames, rejected = [], rejected + (packet.duration or 0) * stream.time_base
            for frame in frames:
                if form != (form := (frame.format.name, frame.layout.name, frame.rate)):
                    resampler = av.AudioResampler("flt", layout, rate)
                end, frame.pts = (frame.pts or 0) - (stream.start_time or 0), None
                for part in resampler.resample(frame):
                    part.pts = None
                    fifo.write(part)
            while block := fifo.read(rate, partial=not packet.size):
                yield block.to_ndarray().reshape(block.samples, -1), rate
        lost = max(rejected, end * stream.time_base - fifo.samples_written / rate)
    if lost > _PAUSE:
        logger.warning("%s is damaged: %.1f s or more could not be decoded.", ascii(path), lost)


def _of_segment(segment: Segment) -> Iterator[tuple[np.ndarray, int]]:
    """Read a segment with libsndfile, by whose samples SpeechBrain's manifests count."""
    with ExitStack() as stack:
        files = [stack.enter_context(open_audio(path)) for path in segment.files]
        for blocks in zip(*(file.blocks(*segment.span(file)) for file in files), strict=True):
            yield np.hstack(blocks), files[0].sample_rate


def _mono(block: Tensor, segment: Segment) -> Tensor:
    if fault := bad_samples(block):
        raise AudioError(f"In its audio, {fault}. Repair the file.")
    if (channel := segment.channel_of(block.size(1))) is not None:
        return block[:, channel]
    mix = block.mean(1)
    if 100 * mix.square().mean() < block.square().mean() > 1e-5:
        raise AudioError("Its channels cancel when mixed, as one is inverted. Give --channel 0.")
    return mix


def _quietest(samples: Tensor, rate: int, low: int, high: int) -> int:
    """The middle of the quietest stretch from ``low`` to ``high``. Of equal ones, the last."""
    step, size = max(rate // 100, 1), round(100 * _PAUSE)
    loudness = samples[low:high].unfold(0, step, step).var(1).unfold(0, size, 1).sum(1)
    return low + (len(loudness) - 1 - int(torch.argmin(loudness.flip(0))) + size // 2) * step

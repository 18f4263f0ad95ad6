"""Read a long recording in overlapping windows, which hand over where it is quietest."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from robust_sb.corpus.audio import AudioError, bad_samples, load_audio
from robust_sb.corpus.decoding import open_audio
from robust_sb.corpus.sources import Segment, Source

LONGEST_PASS = 30  # Seconds. This is Whisper's window, and more than most models are trained on.
_PAUSE = 0.2  # Seconds over which the loudness is taken.


class Clip(NamedTuple):
    """Samples, of which those from ``start`` to ``stop`` are its own. The rest is context."""

    samples: Tensor
    start: int
    stop: int


def whole(source: Source, rate: int) -> Clip:
    """A recording that is short enough for one pass."""
    samples = load_audio(source, rate)
    if fault := bad_samples(samples):
        raise AudioError(f"In its audio, {fault}. Repair the file.")
    return Clip(samples, 0, len(samples))


def windows(source: Source, rate: int, longest: float, context: float) -> Iterator[Clip]:
    """Clips of up to ``longest`` seconds, with up to ``context`` seconds on each side."""
    segment = Segment.of(source)
    with open_audio(segment.files[0]) as file:
        first, last = segment.span(file)
        own_rate, end = file.sample_rate, first + file.promised(first, last)
    seam, margin = first, round(context * own_rate)
    while seam < end:
        start = max(first, seam - margin)
        stop = min(end, start + int(longest * own_rate))
        part = {"files": segment.files, "start": start, "stop": stop, "channel": segment.channel}
        samples, scale = whole(part, rate).samples, rate / own_rate
        begin = round((seam - start) * scale)
        if stop == end or len(samples) < (stop - start) * scale - 1:  # A header may promise more.
            yield Clip(samples, begin, len(samples))
            return
        after = round(context * rate)
        cut = _quietest(samples, rate, len(samples) // 2, len(samples) - after)
        yield Clip(samples[: cut + after], begin, cut)
        seam = start + round(cut / scale)


def _quietest(samples: Tensor, rate: int, low: int, high: int) -> int:
    """The middle of the quietest stretch from ``low`` to ``high``. Of equal ones, the last."""
    size, step = round(_PAUSE * rate), max(rate // 100, 1)
    loudness = samples[low:high].unfold(0, size, step).var(1)
    return low + (len(loudness) - 1 - int(torch.argmin(loudness.flip(0)))) * step + size // 2

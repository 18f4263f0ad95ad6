"""Waveform augmenters that keep a short or padded row's speech where it is."""

import math
from typing import Any

import torch
from speechbrain.augment import time_domain as stock
from torch import Tensor

from robust_sb.compat.upstream import check_names
from robust_sb.core.lengths import Lengths, along, check_share, upload
from robust_sb.core.padding import extend
from robust_sb.ragged.relative import own_frames
from robust_sb.ragged.tensor import layout_of, mark, plain
from robust_sb.swap.proxy import Proxy

_FFT_MULTIPLE = 4096  # A size with large prime factors is slow to transform.


class AddReverb(stock.AddReverb):
    """SpeechBrain's ``AddReverb``, whose echo neither wraps to the start nor enters the padding.

    Stock's convolution is circular, so what rings past the end of a clip comes out before its
    speech. Here that part is cut off, and each row keeps its own mean amplitude.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_names(stock.AddReverb)
        super().__init__(*args, **kwargs)

    def forward(self, waveforms: Tensor, lengths: Lengths | None = None) -> Tensor:
        """Reverberate ``[batch, time]`` or ``[batch, time, channels]`` audio."""
        x, frames = plain(waveforms), own_frames(waveforms, lengths, 1)
        if x.numel() == 0:
            return waveforms
        response, dry = self._load_rir(x), frames.fill(x)
        stretch = self.rir_scale_factor * self.clean_sample_rate / self.reverb_sample_rate
        size = x.size(1) + (response.size(1) + 1) * stretch + 1
        with_room = extend(dry, 1, math.ceil(size / _FFT_MULTIPLE) * _FFT_MULTIPLE).float()

        wet = stock.AddReverb.forward(Proxy(self, _load_rir=lambda _: response.float()), with_room)
        wet = frames.fill(wet[:, : x.size(1)])
        level = wet.abs().sum(1, keepdim=True).clamp(min=torch.finfo(wet.dtype).tiny)
        wet = wet / level * dry.float().abs().sum(1, keepdim=True)
        return mark(
            torch.where(along(frames.mask(x), x, 1), wet.to(x.dtype), x), layout_of(waveforms)
        )


class DropChunk(stock.DropChunk):
    """SpeechBrain's ``DropChunk``, with chunks that lie inside each row and can be capped.

    If no row needs shorter chunks, the result for a given seed is stock's.

    Arguments
    ---------
    max_share : float, optional
        The largest share, from 0 to 1, of a row's own samples that its chunks may cover together.
        In a row where they could cover more, the range of their lengths shrinks in proportion.

    Example
    -------
    >>> drop = DropChunk(1000, 2000, 5, 5, max_share=0.2)
    >>> dropped = drop(torch.ones(2, 16000), lengths=[1.0, 0.1]) == 0
    >>> bool(0 < dropped[1].sum() <= 320), bool(dropped[1, 1600:].any())
    (True, False)
    """

    def __init__(self, *args: Any, max_share: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_share(max_share)
        self.max_share = max_share

    def forward(self, waveforms: Tensor, lengths: Lengths | None = None) -> Tensor:
        """Drop chunks from a copy of ``[batch, time]`` or ``[batch, time, channels]`` audio."""
        x, frames = plain(waveforms), own_frames(waveforms, lengths, 1)
        if x.numel() == 0:
            return waveforms
        dry, limits = frames.fill(x), [self._limits(count) for count in frames.tolist()]
        # Stock truncates, so half a sample more gives it the exact counts.
        relative = upload(((frames.counts.cpu().double() + 0.5) / x.size(1)).float(), x.device)
        if any(limits):
            rows = zip(limits, dry.split(1), relative.split(1), strict=True)
            y = torch.cat([stock.DropChunk.forward(Proxy(self, **own), *row) for own, *row in rows])
        else:
            y = super().forward(dry, relative)
        return mark(torch.where(along(frames.mask(x), x, 1), y, x), layout_of(waveforms))

    def _limits(self, count: int) -> dict[str, int]:
        """The settings that a row of ``count`` samples needs in place of the given ones, if any."""
        first = self.drop_start + count * (self.drop_start < 0)
        last = count if self.drop_end is None else self.drop_end + count * (self.drop_end < 0)
        start = min(max(first, 0), count)
        end = min(max(last, start), count)
        longest = min(self.drop_length_high, end - start)
        if self.max_share is not None:
            longest = min(longest, int(self.max_share * count) // max(self.drop_count_high, 1))
        if (start, end, longest) == (first, last, self.drop_length_high):
            return {}
        shortest = self.drop_length_low * longest // max(self.drop_length_high, 1)
        sizes = {"drop_length_low": shortest, "drop_length_high": longest}
        return {"drop_start": start, "drop_end": end, **sizes}

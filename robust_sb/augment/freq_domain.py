"""Spectrogram masking and warping that respect each utterance's length."""

import random
from typing import Any

import torch
from speechbrain.augment import freq_domain as stock
from torch import Tensor

from robust_sb.core.lengths import Lengths, along, check_rows, check_share, frame_mask
from robust_sb.core.padding import extend
from robust_sb.ragged.relative import own_frames
from robust_sb.ragged.tensor import layout_of, mark, plain
from robust_sb.swap import auditing


class SpectrogramDrop(stock.SpectrogramDrop):
    """SpeechBrain's ``SpectrogramDrop``, with masks that lie inside each row and can be capped.

    ``Augmenter`` passes ``lengths`` by itself. Padding is neither masked nor used to fill a mask.
    With no cap and no padding, the result for a given seed is stock's. The input is not changed.

    Arguments
    ---------
    max_share : float, optional
        The largest share, from 0 to 1, of a row's own frames (of the bins, for ``dim=2``) that its
        masks may cover together. Masks that would cover more shrink in proportion.

    Example
    -------
    >>> drop = SpectrogramDrop(15, 25, 4, 4, max_share=0.2)
    >>> masked = drop(torch.ones(2, 400, 1), lengths=torch.tensor([1.0, 0.1])) == 0
    >>> bool(0 < masked[1, :40].sum() <= 8), bool(masked[1, 40:].any())
    (True, False)
    """

    def __init__(self, *args: Any, max_share: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_share(max_share)
        self.max_share = max_share

    def forward(self, spectrogram: Tensor, lengths: Lengths | None = None) -> Tensor:
        """Mask a copy of ``[batch, time, bins]`` or ``[batch, channels, time, bins]`` features."""
        batch_size, time = len(spectrogram), int(spectrogram.size(-2))
        needs_no_counts = self.replace == "zeros" and not layout_of(spectrogram)
        if needs_no_counts and isinstance(lengths, Tensor) and not lengths.is_cpu:
            check_rows("lengths", lengths, batch_size)  # Reading them would wait for the device.
            num_frames = plain(lengths.float() * time).round().long().clamp(0, time)
        else:
            frames = own_frames(spectrogram, lengths, spectrogram.dim() - 2)
            num_frames = frames.on(spectrogram.device)
            if not any(frames.tolist()):
                return spectrogram
        if spectrogram.numel() == 0:
            return spectrogram

        x = plain(spectrogram).flatten(0, -3)
        num_frames = num_frames.repeat_interleave(len(x) // batch_size)
        # Stock draws on the device, and waits. With a cap, its draws need not be matched.
        like = x if self.max_share is None else torch.empty(0, device="cpu")
        count = int(_draw(self.drop_count_low, self.drop_count_high + 1, (1,), like))
        if count == 0:
            return spectrogram

        valid = frame_mask(num_frames, time)
        if self.dim == 1:
            mask = self._draw_mask(num_frames, time, count).unsqueeze(2)
        else:
            bins = torch.full_like(num_frames, x.size(2))
            mask = self._draw_mask(bins, x.size(2), count).unsqueeze(1)
        filling = self._filling(x, num_frames, valid)
        masked = torch.where(mask & valid.unsqueeze(2), filling, x)
        return mark(masked.reshape(spectrogram.shape), layout_of(spectrogram))

    def _draw_mask(self, extents: Tensor, size: int, count: int) -> Tensor:
        """A ``[batch, size]`` union of ``count`` spans within the first ``extents`` positions."""
        shape = (len(extents), count)
        widths = _draw(self.drop_length_low, self.drop_length_high, shape, extents)
        extents = extents.unsqueeze(1)
        if self.max_share is not None:
            budget = (extents * self.max_share + 1e-4).long()
            total = widths.sum(1, keepdim=True).clamp(min=1)
            # Rounding the running sum spends the whole budget, however many masks share it.
            ends = widths.cumsum(1) * torch.minimum(budget, total) // total
            widths = ends.diff(dim=1, prepend=torch.zeros_like(total))

        if self.max_share is None and (self.dim != 1 or bool((extents == size).all())):
            starts = _draw(0, size, shape, extents)
        else:
            # Without a cap, a mask may run into the row's end and be cut there, as stock's does.
            room = extents if self.max_share is None else extents - widths + 1
            starts = (torch.rand(shape, device=extents.device) * room).long()
        offsets = torch.arange(size, device=extents.device) - starts.unsqueeze(2)
        return ((offsets >= 0) & (offsets < widths.unsqueeze(2))).any(1)

    def _filling(self, x: Tensor, num_frames: Tensor, valid: Tensor) -> Tensor:
        """What a mask shows, taken from valid frames only."""
        kind = self.replace
        if kind == "random_selection":
            kind = random.choice([option for option in self.replace_opts if option != kind])
        if kind == "zeros":
            return x.new_zeros(())
        if kind == "mean":
            return x.detach()[valid].mean()
        if kind == "rand":
            low, high = x.detach()[valid].aminmax()
            return torch.rand_like(x) * (high - low) + low

        rows = torch.arange(len(x), device=x.device)
        frames = torch.arange(x.size(1), device=x.device)
        if kind == "cutcat":
            rows = torch.where(num_frames.roll(1) > 0, rows.roll(1), rows)
        else:
            shift = _draw(1, x.size(1), (1,), x)
            frames = frames - 1 - (shift - 1) % (num_frames.unsqueeze(1) - 1).clamp(min=1)
        return x[rows.unsqueeze(1), frames % num_frames[rows].clamp(min=1).unsqueeze(1)]


class Warping(stock.Warping):
    """SpeechBrain's ``Warping``, which warps each row within its own frames.

    With no padding the rows share a warp, and the result for a given seed is stock's.
    A row of no more than twice ``warp_window`` frames is left as it is.

    Example
    -------
    >>> x = torch.ones(2, 200, 1).index_fill(1, torch.arange(20, 200), 0)
    >>> bool(Warping()(x, lengths=[1.0, 0.1])[1, 20:].any())
    False
    """

    def forward(self, spectrogram: Tensor, lengths: Lengths | None = None) -> Tensor:
        """Warp a copy of ``[batch, time, bins]`` or ``[batch, channels, time, bins]`` features."""
        x = plain(spectrogram)
        frames = own_frames(spectrogram, lengths, x.dim() - 2)
        # With too few bins to warp, stock would leave its result transposed.
        if x.numel() == 0 or (self.dim == 2 and x.size(-1) <= 2 * self.warp_window):
            return spectrogram
        warp = super().forward
        y = extend(
            auditing.ByRow(lambda rows: warp(rows.clone())).on_frames(x, frames),
            frames.dim,
            x.size(-2),
        )
        return mark(torch.where(along(frames.mask(x), x, frames.dim), y, x), layout_of(spectrogram))


def _draw(low: int, high: int, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Integers from ``low`` to just below ``high``, or ``low`` itself when the two are equal."""
    return torch.randint(low, max(high, low + 1), shape, device=like.device)

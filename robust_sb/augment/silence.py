"""Silence after the speech, which a length-aware model no longer gets from its batch."""

import torch
from torch import Tensor

from robust_sb.core.lengths import Lengths, on_device, to_lengths, whole_samples
from robust_sb.core.padding import extend
from robust_sb.ragged.relative import own_frames
from robust_sb.ragged.tensor import plain


class TrailingSilence(torch.nn.Module):
    """Ends some rows with silence of a random length, which counts as part of the row.

    A stock model sees each clip before another amount of padding in every epoch, and so learns not
    to rely on where a clip ends. This gives that back to a length-aware model. It returns the
    new lengths too, and ``Augmenter`` hands them on.

    Arguments
    ---------
    max_samples : int
        The longest silence. Lengths up to it are equally likely.
    probability : float
        Each row's chance of getting silence. The others end as they do in evaluation.

    Example
    -------
    >>> wavs, lengths = TrailingSilence(1, probability=1)(torch.ones(2, 3), [1, 1 / 3])
    >>> wavs[1], lengths
    (tensor([1., 0., 0., 0.]), tensor([1.0000, 0.5000]))
    """

    def __init__(self, max_samples: int, probability: float = 0.5) -> None:
        super().__init__()
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must lie between 0 and 1, not {probability!r}.")
        self.max_samples, self.probability = whole_samples("max_samples", max_samples), probability

    def forward(self, waveforms: Tensor, lengths: Lengths | None = None) -> tuple[Tensor, Tensor]:
        """``[batch, time]`` or ``[batch, time, channels]`` audio, and its relative lengths."""
        x, frames = plain(waveforms), own_frames(waveforms, lengths, 1)
        counts = frames.counts.cpu()
        chosen = torch.rand(len(x), device="cpu") < self.probability
        counts = counts + chosen * torch.randint_like(counts, 1, self.max_samples + 1)
        y = extend(frames.fill(x), 1, max(counts.tolist(), default=0))
        return y, on_device(to_lengths(counts, y.size(1)), x.device)

"""Extending short waveforms with silence, for checkpoints that expect it."""

import logging

import torch
from torch import Tensor

from robust_sb.core.frames import Counts
from robust_sb.core.lengths import is_capturing, whole_samples
from robust_sb.core.padding import extend
from robust_sb.ragged.notices import Notices, Site
from robust_sb.swap.layer import TakesFrames

logger = logging.getLogger(__name__)


class PadWithSilence(TakesFrames, torch.nn.Module):
    """A first layer that extends each waveform to ``min_samples`` and counts the silence as speech.

    It suits a checkpoint that has only ever seen short clips followed by batch padding. It changes
    the lengths, so put it in robust_sb's ``LengthsCapableSequential`` or call
    ``forward_with_lengths``.

    Example
    -------
    >>> layer = PadWithSilence(4)
    >>> wavs, lengths = layer.forward_with_lengths(torch.ones(2, 8), torch.tensor([1, 0.25]))
    >>> wavs[1], lengths
    (tensor([1., 1., 0., 0., 0., 0., 0., 0.]), tensor([1.0000, 0.5000]))
    """

    length_aware = True
    _site = Site("", Notices(), exact=True)

    def __init__(self, min_samples: int) -> None:
        super().__init__()
        self.min_samples = whole_samples("min_samples", min_samples)
        self._announced = False

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """Extend ``[batch, time]`` or ``[batch, time, channels]`` waveforms."""
        if not self._announced and not is_capturing():
            self._announced = True
            logger.info("Waveforms under %d samples are extended with silence.", self.min_samples)
        return extend(self._frames_of(x, lengths, num_frames).fill(x), 1, self.min_samples)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many samples rows of ``num_frames`` samples give."""
        return num_frames.clamp(min=self.min_samples)

    def extra_repr(self) -> str:
        return f"min_samples={self.min_samples}"

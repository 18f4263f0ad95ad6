"""Extending short waveforms with silence, for checkpoints that expect it."""

import logging

import torch
from torch import Tensor

from robust_sb.core.lengths import fill_padding, is_capturing, to_lengths, to_num_frames
from robust_sb.core.padding import extend

logger = logging.getLogger(__name__)


class PadWithSilence(torch.nn.Module):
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

    def __init__(self, min_samples: int) -> None:
        super().__init__()
        if not min_samples >= 1 or min_samples % 1:
            raise ValueError(
                f"min_samples must be a whole number from 1 up, not {min_samples!r}. "
                "For a duration, multiply the seconds by the sample rate."
            )
        self.min_samples = int(min_samples)
        self._announced = False

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """Extend ``[batch, time]`` or ``[batch, time, channels]`` waveforms."""
        if not self._announced and not is_capturing():
            self._announced = True
            logger.info("Waveforms under %d samples are extended with silence.", self.min_samples)
        if num_frames is None and lengths is not None:
            num_frames = to_num_frames(lengths, x.size(1), x.size(0))
        if num_frames is not None:
            x = fill_padding(x, num_frames)
        return extend(x, 1, self.min_samples)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many samples rows of ``num_frames`` samples give."""
        return num_frames.clamp(min=self.min_samples)

    def forward_with_lengths(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the extended waveforms and their new relative lengths."""
        num_frames = to_num_frames(lengths, x.size(1), x.size(0))
        y = self(x, num_frames=num_frames)
        return y, to_lengths(self.output_frames(num_frames), y.size(1))

    def extra_repr(self) -> str:
        return f"min_samples={self.min_samples}"

"""Batch normalisation that survives one value per channel, and can leave the padding out."""

from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import normalization as stock
from torch import Tensor

from robust_sb.compat.torch_internals import is_watched
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import is_plain_cpu
from robust_sb.swap import routes
from robust_sb.swap.batch_norm import lacks_statistics, normalise
from robust_sb.swap.following import follow_norm
from robust_sb.swap.layer import Layer
from robust_sb.swap.registry import drop_in
from robust_sb.swap.statistics import holds_batch_statistics


class _BatchNorm(Layer):
    if TYPE_CHECKING:
        norm: Any
        training: bool

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but one value per channel is normalised by the running statistics."""
        if torch.jit.is_scripting():
            if self.training:
                self._refuse_scripted_counts(x, lengths, num_frames)
            return self._stock_forward(x)
        else:
            frames = self._frames(x, lengths, num_frames) if x.dim() > 2 else None
            if frames is not None and self._reads_padding():
                return self._run(x, frames)
            if self._is_faster_flat(x):
                return self.norm(x.flatten(0, 1)).view(x.shape)
            if not lacks_statistics(self.norm, x):
                return self._stock_forward(x)
            self._warn_once("statistics", "got one value per channel: no batch statistics.")
            return normalise(self.norm, x)

    def _is_faster_flat(self, x: Tensor) -> bool:
        """Whether to normalise ``[frames, channels]``. A CPU is slow on stock's transposed view."""
        if not (self.length_aware and is_plain_cpu(x) and x.dim() == 3 and x.is_contiguous()):
            return False
        is_plain = type(self.norm) is torch.nn.BatchNorm1d and not is_watched(self.norm)
        return is_plain and self._time_dim == 1 and not self._reads_padding()

    def _run(self, x: Tensor, frames: Frames) -> Tensor:
        return follow_norm(self, self._site, frames, x)

    def _reads_padding(self) -> bool:
        return holds_batch_statistics(self.norm)

    def _find_time_dim(self) -> int:
        return 2 if routes.has_channels_first(self) else 1


@drop_in
class BatchNorm1d(_BatchNorm, stock.BatchNorm1d):
    """A batch norm whose statistics come from the rows' own frames, if it is ``length_aware``.

    Example
    -------
    >>> norm = BatchNorm1d(input_size=1, momentum=1.0, length_aware=True)
    >>> _ = norm(torch.tensor([[[1.0], [2.0]], [[3.0], [99.0]]]), lengths=[1.0, 0.5])
    >>> norm.norm.running_mean
    tensor([2.])
    """


@drop_in
class BatchNorm2d(_BatchNorm, stock.BatchNorm2d):
    """A batch norm whose statistics come from the rows' own frames, if it is ``length_aware``."""

"""Pooling that gives a finite frame from any number of frames."""

from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import pooling as stock
from torch import Tensor

from robust_sb.core.lengths import along, fill_padding, full_frames, is_capturing, to_num_frames
from robust_sb.core.padding import extend
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.layer import Layer


class _WindowPooling(Layer):
    """Pools input that is shorter than one window into one frame, from its real frames only."""

    if TYPE_CHECKING:
        pool_layer: Any

    def _axis_and_entry(self) -> tuple[int, int]:
        """The pooled axis that matters most, and its place in the inner layer's arguments."""
        raise NotImplementedError

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        self._axis, entry = self._axis_and_entry()
        kernel, self._step, self._margin, dilation = (
            value if isinstance(value, int) else value[entry % len(value)]
            for name in ("kernel_size", "stride", "padding", "dilation")
            for value in [getattr(self.pool_layer, name, 1)]
        )
        self._window = dilation * (kernel - 1) + 1
        self._ceil = bool(self.pool_layer.ceil_mode)
        self._is_max = hasattr(self.pool_layer, "return_indices")

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        self._require_frames(x)
        dim = self._axis % x.dim()
        num_frames = self._frames(x, lengths, num_frames) if dim == 1 else None
        needed = max(self._window - 2 * self._margin - (self._step - 1 if self._ceil else 0), 1)
        capturing = False
        if not torch.jit.is_scripting():
            capturing = is_capturing()
            if dim == 1:
                self._report_short(x, num_frames, needed, "pools the frames that it has")
        if num_frames is None:
            if not capturing and x.size(dim) >= needed:
                return self._stock_forward(x)
            num_frames = full_frames(x, dim)

        neutral = float("-inf") if self._is_max else 0.0
        x = extend(fill_padding(x, num_frames, dim, neutral), dim, needed, neutral)
        y = self._stock_forward(x)
        if not self._is_max:
            # torch divided by the part of each window within the padded batch, not within the row.
            start = torch.arange(y.size(dim), device=y.device) * self._step - 2 * self._margin
            n = num_frames.unsqueeze(1)
            own = torch.where(n < needed, n, n - start).clamp(1, self._window)
            y = y * along((x.size(dim) - start).clamp(max=self._window) / own, y, dim).to(y.dtype)
        return fill_padding(y, self._windows(num_frames), dim)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give."""
        return self._windows(num_frames) if self._axis == 1 else num_frames

    def _windows(self, num_frames: Tensor) -> Tensor:
        last_start = num_frames + 2 * self._margin - self._window
        if self._ceil:  # A last, partial window counts if it starts before the right margin.
            last_start = torch.minimum(last_start + self._step, num_frames + self._margin) - 1
        return (last_start.clamp(min=0) // self._step + 1) * (num_frames > 0)


@drop_in
class Pooling1d(_WindowPooling, stock.Pooling1d):
    """Stock's, from one frame up.

    Example
    -------
    >>> Pooling1d("avg", 4)(torch.tensor([[[1.0], [3.0]]]))
    tensor([[[2.]]])
    """

    def _axis_and_entry(self) -> tuple[int, int]:
        return self.pool_axis, -1


@drop_in
class Pooling2d(_WindowPooling, stock.Pooling2d):
    """Stock's, from one frame up."""

    def _axis_and_entry(self) -> tuple[int, int]:
        entry = 1 if self.pool_axis[1] == 1 else 0
        return self.pool_axis[entry], entry


def masked_mean(x: Tensor, num_frames: Tensor) -> Tensor:
    """The mean of each row's own frames along axis 1, which is kept. An empty row gives 0."""
    count = along(num_frames.clamp(min=1).unsqueeze(1), x, 1)
    return fill_padding(x, num_frames).sum(1, keepdim=True) / count


def safe_sqrt(variance: Tensor, at_zero: float) -> Tensor:
    """A square root that gives ``at_zero`` at 0, where the true gradient is infinite."""
    zero = variance == 0
    return variance.masked_fill(zero, 1).sqrt().masked_fill(zero, at_zero)


@drop_in
class StatisticsPooling(Layer, stock.StatisticsPooling):
    """Stock's, with a deviation of 0 for a row of one frame or none.

    Stock adds random noise of 1e-5 to 9e-5 to the mean. If ``length_aware``, eval mode adds the
    middle of that range instead, so that an embedding is the same every time.
    """

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """Pool ``[batch, time, channels]`` over each row's own frames."""
        self._require_frames(x)
        if num_frames is None:
            num_frames = (
                full_frames(x, 1)
                if lengths is None
                else to_num_frames(lengths, x.size(1), x.size(0))
            )
            if not self.length_aware and not is_capturing() and bool((num_frames > 1).all()):
                return self._stock_forward(x, lengths)
        mean = masked_mean(x, num_frames)
        statistics = []
        if self.return_mean and self.length_aware and not self.training:
            statistics.append(mean + 5 * self.eps)
        elif self.return_mean:
            statistics.append(mean + self._get_gauss_noise(mean.size(), mean.device).to(mean.dtype))
        if self.return_std:
            squares = fill_padding(x - mean, num_frames).square().sum(1, keepdim=True)
            variance = squares / along((num_frames - 1).clamp(min=1).unsqueeze(1), x, 1)
            statistics.append(safe_sqrt(variance, 0.0) + self.eps)
        return torch.cat(statistics, dim=2)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """One frame for each row."""
        return torch.ones_like(num_frames)

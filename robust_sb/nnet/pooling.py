"""Pooling that gives a finite frame from any number of frames."""

from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import pooling as stock
from torch import Tensor

from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import along, as_tensor, fill_padding, full_frames, is_capturing
from robust_sb.core.padding import extend
from robust_sb.swap.layer import Layer
from robust_sb.swap.registry import drop_in


class _WindowPooling(Layer):
    """Pools input that is shorter than one window into one frame, from its real frames only."""

    if TYPE_CHECKING:
        pool_layer: Any

    def _axis_and_entry(self) -> tuple[int, int]:
        """The pooled axis that matters most, and its place in the inner layer's arguments."""
        raise NotImplementedError

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        axis, entry = self._axis_and_entry()
        self._axis = axis % (3 if "1d" in type(self.pool_layer).__name__ else 4)
        kernel, self._step, self._margin, dilation = (
            value if isinstance(value, int) else value[entry % len(value)]
            for name in ("kernel_size", "stride", "padding", "dilation")
            for value in [getattr(self.pool_layer, name, 1)]
        )
        self._window = dilation * (kernel - 1) + 1
        self._has_gaps = dilation > 1
        self._ceil = bool(self.pool_layer.ceil_mode)
        self._is_max = hasattr(self.pool_layer, "return_indices")

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        self._require_frames(x)
        dim = self._axis
        needed = max(self._window - 2 * self._margin - (self._step - 1 if self._ceil else 0), 1)
        fits = False
        counts: Tensor | None = None
        if torch.jit.is_scripting():
            counts = self._scripted_counts(x, lengths, num_frames) if dim == 1 else None
            fits = x.size(dim) >= (self._window if self._has_gaps else needed)
        else:
            frames = self._frames(x, lengths, num_frames)
            if dim == (1 if frames is None else frames.dim):
                self._report_short(x, frames, needed, "pools the frames that it has")
                counts = None if frames is None else frames.on(x.device)
            fits = not is_capturing() and x.size(dim) >= (
                self._window if self._has_gaps else needed
            )
        if counts is None:
            if fits:
                return self._stock_forward(x)
            counts = full_frames(x, dim)

        neutral = float("-inf") if self._is_max else 0.0
        x = extend(fill_padding(x, counts, dim, neutral), dim, needed, neutral)
        y, n = self._stock_forward(x), counts.unsqueeze(1)
        if self._has_gaps:  # A dilated window can step over every frame of a short row.
            peak = x.amax(dim, keepdim=True).repeat_interleave(self._window, dim)
            missed = along(n < needed, y, dim) | (y == neutral)
            y = torch.where(missed, self._stock_forward(peak).narrow(dim, 0, 1), y)
        if not self._is_max:
            # torch divided by the part of each window within the padded batch, not within the row.
            start = torch.arange(y.size(dim), device=y.device) * self._step - 2 * self._margin
            own = torch.where(n < needed, n, n - start).clamp(1, self._window)
            y = y * along((x.size(dim) - start).clamp(max=self._window) / own, y, dim).to(y.dtype)
        return fill_padding(y, self._windows(counts), dim)

    def _reads_padding(self) -> bool:
        return self._axis == 1

    def _frames_of(self, x: Tensor, lengths: Any, num_frames: Any) -> Frames:
        """Axis 2 of three is the features of ``[batch, time, features]``, or else time."""
        if self._axis != 2 or x.dim() != 3 or isinstance(num_frames, Frames) or is_capturing():
            return super()._frames_of(x, lengths, num_frames)
        if num_frames is not None:
            fit = [int(as_tensor(num_frames).max()) == x.size(dim) for dim in (1, 2)]
        else:
            counts = [as_tensor(lengths) * x.size(dim) for dim in (1, 2)]
            fit = [bool(((n - n.round()).abs() < 1e-3).all()) for n in counts]
        frames = Frames.of(x, lengths, num_frames, 2 if fit[1] else 1)
        if fit[0] == fit[1] and not frames.are_all(x.size(frames.dim)):
            self._warn_once(
                "time axis",
                f"pools axis 2 of {list(x.shape)}, and its lengths do not tell which axis is time. "
                f"It takes axis {frames.dim}. To choose, use robust_sb.carry(x, lengths, dim).",
            )
        return frames

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return self._windows(num_frames) if self._axis == 1 else num_frames

    def _windows(self, num_frames: Tensor) -> Tensor:
        last_start = num_frames + 2 * self._margin - self._window
        if self._ceil:  # A last, partial window counts if it starts before the right margin.
            last_start = torch.minimum(last_start + self._step, num_frames + self._margin) - 1
        return (last_start.clamp(min=0) // self._step + 1) * (num_frames > 0)


@drop_in
class Pooling1d(_WindowPooling, stock.Pooling1d):
    """SpeechBrain's ``Pooling1d``, from one frame up.

    Example
    -------
    >>> Pooling1d("avg", 4)(torch.tensor([[[1.0], [3.0]]]))
    tensor([[[2.]]])
    """

    def _axis_and_entry(self) -> tuple[int, int]:
        return self.pool_axis, -1


@drop_in
class Pooling2d(_WindowPooling, stock.Pooling2d):
    """SpeechBrain's ``Pooling2d``, from one frame up."""

    def _axis_and_entry(self) -> tuple[int, int]:
        entry = 1 if self.pool_axis[1] == 1 else 0
        return self.pool_axis[entry], entry


def safe_sqrt(variance: Tensor, at_zero: float) -> Tensor:
    """A square root that gives ``at_zero`` at 0, where the true gradient is infinite."""
    zero = variance == 0
    return variance.masked_fill(zero, 1).sqrt().masked_fill(zero, at_zero)


@drop_in
class StatisticsPooling(Layer, stock.StatisticsPooling):
    """SpeechBrain's ``StatisticsPooling``, with a deviation of 0 for a row of one frame or none.

    Stock adds random noise of 1e-5 to 9e-5 to the mean. If ``length_aware``, eval mode adds the
    middle of that range instead, so that an embedding is the same every time.
    """

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """Pool ``[batch, time, channels]`` over each row's own frames."""
        self._require_frames(x)
        frames = self._frames(x, lengths, num_frames) or self._frames_of(x, lengths, num_frames)
        is_stock = not (self.length_aware or is_capturing()) and num_frames is None
        if is_stock and bool((frames.counts > 1).all()):
            return self._stock_forward(x, as_tensor(lengths, x))
        wide = x.to(torch.promote_types(x.dtype, torch.float32))  # Squares can pass fp16's range.
        mean = frames.mean(wide)
        statistics = []
        is_exact = self.length_aware or (self._is_unset and num_frames is not None)
        if self.return_mean and is_exact and not self.training:
            statistics.append(mean + 5 * self.eps)
        elif self.return_mean:
            statistics.append(mean + self._get_gauss_noise(mean.size(), mean.device).to(mean.dtype))
        if self.return_std:
            squares = frames.fill(wide - mean).square().sum(1, keepdim=True)
            divisor = (frames.on(x.device) - 1).clamp(min=1).unsqueeze(1)
            statistics.append(safe_sqrt(squares / along(divisor, x, 1), 0.0) + self.eps)
        return torch.cat(statistics, dim=2).to(x.dtype)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return torch.ones_like(num_frames)

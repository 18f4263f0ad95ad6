"""What every convolution shares: its geometry, and padding before the kernel runs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import is_capturing, is_plain_cpu
from robust_sb.core.padding import Geometry, conv_geometry, frames_after, frames_for_stock, pad
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy


class Convolution(Layer):
    """Picks the route: a tuned kernel, stock's ``forward``, or our padding and then stock's sum."""

    if TYPE_CHECKING:  # TorchScript would take these for the attributes' types.
        training: bool
        padding: str
        padding_mode: str
        kernel_size: Any
        stride: Any
        dilation: Any

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        if torch.jit.is_scripting():
            counts = self._scripted_counts(x, lengths, num_frames)
            if counts is None and self._stock_can_pad(x):
                return self._run_stock(x)
            self._require_frames(x)
            x = pad(x, self._time_dim, self._geometry(), self.fallback, counts)
            return self._convolve(self._pad_other_axes(x))
        else:
            if x.dim() == self._time_dim == 2:  # Like torch's, it takes [channels, time] too.
                return self.forward(x.unsqueeze(0))[0]
            frames = self._frames(x, lengths, num_frames)
            y = None if frames is None else self._as_product(x, frames)
            if y is not None:
                return y
            if self._is_tuned_for(x):
                y = self._convolve_tuned(self._pad(x, frames))
                if frames is None and self.training:  # A later dropout draws in memory order.
                    return y.transpose(1, -1).contiguous().transpose(1, -1)
                return y
            if frames is None and self._stock_can_pad(x):
                return self._stock_forward(x)
            y = self._convolve(self._pad(x, frames))
            # What follows copies own frames, and a CPU is slow on two orders in memory at once.
            is_padded = frames is not None and not frames.are_all(x.size(frames.dim))
            return y.contiguous() if is_padded and y.dim() == 3 and is_plain_cpu(y) else y

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give."""
        return frames_after(num_frames, self._geometry())

    def _geometry(self) -> Geometry:
        return conv_geometry(
            self.padding, self.padding_mode, self.kernel_size, self.stride, self.dilation
        )

    def _reads_padding(self) -> bool:
        return self._geometry().window > 1

    def _as_product(self, x: Tensor, frames: Frames) -> Tensor | None:
        """The output by a matrix product, where that is faster."""
        return None

    def _is_tuned_for(self, x: Tensor) -> bool:
        return False

    def _convolve_tuned(self, padded: Tensor) -> Tensor:
        raise NotImplementedError

    def _convolve(self, padded: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            padding, self.padding = self.padding, "valid"
            y = self._run_stock(padded)
            self.padding = padding
            return y
        else:
            return self._stock.forward(Proxy(self, padding="valid"), padded)

    def _run_stock(self, x: Tensor) -> Tensor:
        y = self._stock_forward(x)
        assert y is not None  # TorchScript finds a path through stock's QConv2d with no result.
        return y

    def _stock_can_pad(self, x: Tensor) -> bool:
        return self._stock_can_pad_axis(x.size(self._time_dim), self._geometry())

    def _stock_can_pad_axis(self, size: int, geometry: Geometry) -> bool:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_capturing():
                return False
        return self.padding_mode != "zeros" and size >= frames_for_stock(geometry)

    def _pad(self, x: Tensor, frames: Frames | None) -> Tensor:
        geometry = self._geometry()
        self._check(x, frames, geometry)
        if frames is None or (
            frames.is_clean and geometry.stride == 1 and not self._reads_padding()
        ):
            return self._pad_other_axes(pad(x, self._time_dim, geometry, self.fallback))
        return self._pad_other_axes(frames.pad(x, geometry, self.fallback))

    def _pad_other_axes(self, x: Tensor) -> Tensor:
        return x

    def _check(self, x: Tensor, frames: Frames | None, geometry: Geometry) -> None:
        self._require_frames(x)
        remedy = f"pads with fallback='{self.fallback}'"
        self._report_short(x, frames, frames_for_stock(geometry), remedy)


class Convolution2d(Convolution):
    """Pads frequency as well. Time is the second kernel entry, or the first with ``swap``."""

    def _configure(self, fallback: str, length_aware: bool) -> None:
        self._time_entry = 0 if getattr(self, "swap", False) else 1
        super()._configure(fallback, length_aware)
        self._frequency_dim = 2
        if getattr(self, "skip_transpose", False):
            first = 1 if getattr(self, "unsqueeze", False) else 2
            self._time_dim = first + self._time_entry
            self._frequency_dim = first + 1 - self._time_entry

    def _geometry(self) -> Geometry:
        return self._axis_geometry(self._time_entry)

    def _axis_geometry(self, entry: int) -> Geometry:
        i = entry == 1  # TorchScript indexes tuples by constants only.
        kernel = self.kernel_size[1] if i else self.kernel_size[0]
        stride = self.stride[1] if i else self.stride[0]
        dilation = self.dilation[1] if i else self.dilation[0]
        g = conv_geometry(self.padding, self.padding_mode, kernel, stride, dilation)
        if self.padding == "causal":  # Stock pads the first entry's axis, by the second's dilation.
            left = 0 if i else (kernel - 1) * self.dilation[1]
            return Geometry(left, 0, g.window, g.stride, g.mode)
        return g

    def _stock_can_pad(self, x: Tensor) -> bool:
        time, other = self._geometry(), self._axis_geometry(1 - self._time_entry)
        fits = self._stock_can_pad_axis(x.size(self._time_dim), time)
        return fits and self._stock_can_pad_axis(x.size(self._frequency_dim), other)

    def _pad_other_axes(self, x: Tensor) -> Tensor:
        return pad(x, self._frequency_dim, self._axis_geometry(1 - self._time_entry), self.fallback)

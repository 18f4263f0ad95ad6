"""Convolutions that run on any number of frames.

Each takes stock's arguments and two more. ``fallback`` (``"zeros"`` or ``"replicate"``) pads input
that is too short for ``padding_mode`` or for one window. With ``length_aware``, the ``lengths`` or
``num_frames`` given to ``forward`` make each row be padded at its own end.

``Conv2d`` decides on the fallback for time and for frequency separately. ``padding_mode="zeros"``,
which stock refuses, pads with zeros. A batch of no frames raises ``InputTooShortError``.
"""

from typing import TYPE_CHECKING

import torch
from speechbrain.nnet import CNN as stock
from torch import Tensor

from robust_sb.compat.torch_internals import children, inner_padding
from robust_sb.core.frames import Frames
from robust_sb.core.padding import Geometry, conv_geometry
from robust_sb.fast.channels_last import conv2d, depthwise
from robust_sb.fast.products import convolve_windows
from robust_sb.fast.selector import can_replace, is_dense, is_depthwise, is_front_end
from robust_sb.swap.convolving import Convolution, Convolution2d
from robust_sb.swap.following import attach_frames, follow_all, output_frames
from robust_sb.swap.layer import Composite
from robust_sb.swap.registry import drop_in


@drop_in
class Conv1d(Convolution, stock.Conv1d):
    """``[batch, time, channels]`` convolution from one frame up.

    Example
    -------
    >>> conv = Conv1d(out_channels=8, kernel_size=31, in_channels=4)
    >>> conv(torch.rand(12, 13, 4)).shape
    torch.Size([12, 13, 8])
    """

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        # What ``default_padding`` makes the inner convolution add, on both sides together.
        self._inner_padding = inner_padding(self.conv)

    def _find_time_dim(self) -> int:
        return 2 if self.skip_transpose and not self.unsqueeze else 1

    def _geometry(self) -> Geometry:
        g = conv_geometry(
            self.padding, self.padding_mode, self.kernel_size, self.stride, self.dilation
        )
        return Geometry(g.left, g.right, g.window - self._inner_padding, g.stride, g.mode)

    def _reads_padding(self) -> bool:
        return self._geometry().window + self._inner_padding > 1

    def _as_product(self, x: Tensor, frames: Frames) -> Tensor | None:
        conv = self.conv
        if self.skip_transpose or self.unsqueeze or x.dim() != 3 or not frames.is_known:
            return None
        g = self._geometry()
        if not (can_replace(conv, x) and is_dense(conv) and g.left + g.right + 1 == g.window):
            return None
        self._check(x, frames, g)
        return convolve_windows(x, conv, frames, g, self.fallback)

    def _is_tuned_for(self, x: Tensor) -> bool:
        conv = self.conv
        time_major = not self.skip_transpose and x.dim() == 3
        return time_major and can_replace(conv, x) and is_depthwise(conv)

    def _convolve_tuned(self, x: Tensor) -> Tensor:
        conv = self.conv
        return depthwise(x, conv.weight, conv.bias, conv.padding[0])

    def _convolve(self, x: Tensor) -> Tensor:
        if self.unsqueeze:
            y = self.conv(x.unsqueeze(1)).squeeze(1)
        else:
            y = self.conv(x if self.skip_transpose else x.transpose(1, -1))
        return y if self.skip_transpose else y.transpose(1, -1)


@drop_in
class Conv2d(Convolution2d, stock.Conv2d):
    """``[batch, time, frequency, channels]`` convolution from one frame up.

    Example
    -------
    >>> conv = Conv2d(out_channels=8, kernel_size=3, input_shape=(2, 1, 40))
    >>> conv(torch.rand(2, 1, 40)).shape
    torch.Size([2, 1, 40, 8])
    """

    def _is_tuned_for(self, x: Tensor) -> bool:
        # With swap, stock's order in memory follows its input's, and training needs that order.
        plain = self.skip_transpose or self.max_norm is not None or (self.swap and self.training)
        fits = not plain and x.dim() == 4 - self.unsqueeze
        return fits and can_replace(self.conv, x) and is_front_end(self.conv)

    def _convolve_tuned(self, x: Tensor) -> Tensor:
        if self.unsqueeze:
            return conv2d(x.unsqueeze(3), self.conv, self.swap).squeeze(3)
        return conv2d(x, self.conv, self.swap)

    def _convolve(self, x: Tensor) -> Tensor:
        if self.max_norm is not None:
            weight = self.conv.weight
            weight.data = weight.data.renorm(2, 0, self.max_norm)
        if not self.skip_transpose:
            x = x.transpose(1, -1)
            x = x.transpose(-1, -2) if self.swap else x
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # Guessing at the layout would rule out one frame.
                x = x.clone(memory_format=torch.contiguous_format)
        y = self.conv(x.unsqueeze(1)).squeeze(1) if self.unsqueeze else self.conv(x)
        if not self.skip_transpose:
            y = y.transpose(1, -1)
            y = y.transpose(1, 2) if self.swap else y
        return y


@drop_in
class SincConv(Convolution, stock.SincConv):
    """Sinc filters over ``[batch, time]`` or ``[batch, time, channels]``, from one sample up."""


class _Separable(Composite):
    if TYPE_CHECKING:
        depthwise: torch.nn.Module

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return output_frames(self.depthwise, num_frames)

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return attach_frames(*follow_all(children(self).items(), self._site, frames, x))


@drop_in
class DepthwiseSeparableConv1d(_Separable, stock.DepthwiseSeparableConv1d):
    """A depthwise and a pointwise ``Conv1d``, from one frame up."""


@drop_in
class DepthwiseSeparableConv2d(_Separable, stock.DepthwiseSeparableConv2d):
    """A depthwise and a pointwise ``Conv2d``, from one frame up."""

"""Branchformer's gating unit and the convolutional front end, from one frame up."""

import torch
from speechbrain.lobes.models import convolution as stock
from speechbrain.nnet.normalization import LayerNorm
from torch import Tensor

from robust_sb.core.lengths import fill_padding, is_capturing
from robust_sb.kernels.dispatch import can_replace, is_depthwise, is_watched
from robust_sb.kernels.gating import gate
from robust_sb.nnet.CNN import Conv1d
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.following import followed, output_frames
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy, bind

USUAL_PARTS = (torch.nn.Identity, LayerNorm, Conv1d, torch.nn.Dropout)


@drop_in
class ConvolutionalSpatialGatingUnit(Layer, stock.ConvolutionalSpatialGatingUnit):
    """Stock's, which needs 16 frames at kernel 31, from one frame up.

    Example
    -------
    >>> ConvolutionalSpatialGatingUnit(64)(torch.rand(12, 13, 64)).shape
    torch.Size([12, 13, 32])
    """

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        num_frames = self._frames(x, lengths, num_frames)
        if self._is_tuned_for(x):
            return self._gate_tuned(x, num_frames)
        if num_frames is None:
            return stock.ConvolutionalSpatialGatingUnit.forward(self, x)
        unit = Proxy(self, conv=bind(self.conv, num_frames))
        return stock.ConvolutionalSpatialGatingUnit.forward(unit, fill_padding(x, num_frames))

    def _is_tuned_for(self, x: Tensor) -> bool:
        """Whether the unit is built as Branchformer builds it, with nothing hooked inside."""
        parts = self._modules
        conv = parts["conv"]
        if is_capturing() or tuple(map(type, parts.values())) != USUAL_PARTS or x.dim() != 3:
            return False
        inner, norm = conv._modules["conv"], parts["norm"]._modules["norm"]
        return (
            can_replace(inner, x, 1)
            and is_depthwise(inner)
            and inner.padding == (0,)
            and inner.kernel_size[0] % 2 == 1
            and conv.padding != "valid"
            and inner.in_channels * 2 == x.size(2)
            and type(norm) is torch.nn.LayerNorm
            and not is_watched(norm, *parts.values())
        )

    def _gate_tuned(self, x: Tensor, num_frames: Tensor | None) -> Tensor:
        conv, norm, dropout = self.conv, self.norm.norm, self.dropout
        geometry, inner = conv._geometry(), conv.conv
        conv._check(x, num_frames, geometry)
        weights = norm.weight, norm.bias, inner.weight, inner.bias
        y = gate(x, weights, norm.eps, geometry, conv.fallback, num_frames)
        if not dropout.training or dropout.p == 0:
            return y
        # Dropout draws in memory order. Drawing in stock's layout gives stock's mask for a seed.
        return y.mul_(dropout(y.new_ones(y.mT.shape).mT))


@drop_in
class ConvBlock(BuiltByRunning, stock.ConvBlock):
    """One block of ``ConvolutionFrontEnd``."""

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give."""
        return output_frames(self.convs, num_frames)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        convs, shortcut = followed(self.convs, num_frames), followed(self.reduce_conv, num_frames)
        return stock.ConvBlock.forward(Proxy(self, convs=convs, reduce_conv=shortcut), x)


@drop_in
class ConvolutionFrontEnd(Chain, stock.ConvolutionFrontEnd):
    """Stock's, from one frame up. ``forward_with_lengths`` gives the subsampled lengths."""

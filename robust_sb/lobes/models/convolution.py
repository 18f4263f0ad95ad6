"""Branchformer's gating unit and the convolutional front end, from one frame up."""

import torch
from speechbrain.lobes.models import convolution as stock
from speechbrain.nnet.normalization import LayerNorm
from torch import Tensor

from robust_sb.compat.torch_internals import children, is_watched
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import (
    is_capturing,
)
from robust_sb.kernels.dispatch import can_replace, is_depthwise
from robust_sb.kernels.gating import gate
from robust_sb.nnet.CNN import Conv1d
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.swap.following import output_frames
from robust_sb.swap.layer import Composite
from robust_sb.swap.registry import drop_in

USUAL_PARTS = (torch.nn.Identity, LayerNorm, Conv1d, torch.nn.Dropout)


@drop_in
class ConvolutionalSpatialGatingUnit(Composite, stock.ConvolutionalSpatialGatingUnit):
    """Stock's, which needs 16 frames at kernel 31, from one frame up.

    Example
    -------
    >>> ConvolutionalSpatialGatingUnit(64)(torch.rand(12, 13, 64)).shape
    torch.Size([12, 13, 32])
    """

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        if torch.jit.is_scripting():
            self._refuse_scripted_counts(x, lengths, num_frames)
            return self._stock_forward(x)
        else:
            frames = self._frames(x, lengths, num_frames)
            if self._is_tuned_for(x):
                return self._gate_tuned(x, frames)
            return self._stock_forward(x) if frames is None else self._run(frames.fill(x), frames)

    def _is_tuned_for(self, x: Tensor) -> bool:
        """Whether the unit is built as Branchformer builds it, with nothing hooked inside."""
        parts = children(self)
        conv = parts["conv"]
        if is_capturing() or tuple(map(type, parts.values())) != USUAL_PARTS or x.dim() != 3:
            return False
        inner, norm = children(conv)["conv"], children(parts["norm"])["norm"]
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

    def _gate_tuned(self, x: Tensor, frames: Frames | None) -> Tensor:
        conv, norm, dropout = self.conv, self.norm.norm, self.dropout
        geometry, inner = conv._geometry(), conv.conv
        conv._check(x, frames, geometry)
        weights = norm.weight, norm.bias, inner.weight, inner.bias
        counts = None if frames is None else frames.counts
        y = gate(x, weights, norm.eps, geometry, conv.fallback, counts)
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

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return self._run_strided(x, frames, "convs", "reduce_conv")


@drop_in
class ConvolutionFrontEnd(Chain, stock.ConvolutionFrontEnd):
    """Stock's, from one frame up. ``forward_with_lengths`` gives the subsampled lengths."""

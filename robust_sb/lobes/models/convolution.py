"""Branchformer's gating unit and the convolutional front end, from one frame up."""

from typing import Any

import torch
import torch.nn.functional as F
from speechbrain.lobes.models import convolution as stock
from speechbrain.nnet.normalization import LayerNorm
from torch import Tensor

from robust_sb.compat.torch_internals import children, is_watched
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.fast.gating import gate
from robust_sb.fast.packing import Packing
from robust_sb.fast.selector import can_replace, is_depthwise
from robust_sb.nnet.CNN import Conv1d
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.swap.following import output_frames
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in

FRONT_END_WORK = 2500  # For each value of the input, in multiply-adds or what takes as long.
USUAL_PARTS = (torch.nn.Identity, LayerNorm, Conv1d, torch.nn.Dropout)


@drop_in
class ConvolutionalSpatialGatingUnit(Composite, stock.ConvolutionalSpatialGatingUnit):
    """Branchformer's gating unit from one frame up. SpeechBrain's needs 16 frames at kernel 31.

    Example
    -------
    >>> ConvolutionalSpatialGatingUnit(64)(torch.rand(12, 13, 64)).shape
    torch.Size([12, 13, 32])
    """

    def _route(self, x: Tensor, frames: Frames | None) -> Tensor:
        if self._is_tuned_for(x):
            counts = [x.size(1)] * len(x) if frames is None else frames.tolist()
            return self._dropped(self._gate_tuned(x, frames, [(x.size(1), counts)]))
        return self._stock_forward(x) if frames is None else self._run(*frames.clean(x))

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

    def _packed(self, packing: Packing, gelu: str | None = None) -> Any:
        """With a ``gelu``'s ``approximate``, that activation comes first."""

        def run(x: Tensor) -> Tensor:
            share = self.dropout.p * self.dropout.training
            if self._is_tuned_for(x) and share < 0.99:
                groups = [(group.size, group.frames.tolist()) for group in packing.groups]
                return self._gate_tuned(x, packing.groups[-1].frames, groups, gelu, share)
            x = x if gelu is None else F.gelu(x, approximate=gelu)
            return self._stock.forward(self._with_packing(packing), x)

        return run

    def _gate_tuned(self, x: Tensor, frames: Frames | None, groups: Any, *fused: Any) -> Tensor:
        """Run the tuned kernel. ``frames`` must hold the shortest row, for the warning about it."""
        conv, norm = self.conv, self.norm.norm
        geometry, inner = conv._geometry(), conv.conv
        conv._check(x, frames, geometry)
        weights = norm.weight, norm.bias, inner.weight, inner.bias
        return gate(x, weights, norm.eps, geometry, conv.fallback, groups, *fused)

    def _dropped(self, y: Tensor) -> Tensor:
        dropout = self.dropout
        if not dropout.training or dropout.p == 0:
            return y
        # Dropout draws in memory order. Drawing in stock's layout gives stock's mask for a seed.
        return y.mul_(dropout(y.new_ones(y.mT.shape).mT))


@drop_in
class ConvBlock(BuiltByRunning, stock.ConvBlock):
    """One block of ``ConvolutionFrontEnd``."""

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return output_frames(self.convs, num_frames)

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return self._run_strided(x, frames, "convs", "reduce_conv")


@drop_in
class ConvolutionFrontEnd(Chain, stock.ConvolutionFrontEnd):
    """The front end from one frame up. ``forward_with_lengths`` gives the subsampled lengths."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return in_groups(self, super()._run, x, frames, FRONT_END_WORK * x.shape[2:].numel())

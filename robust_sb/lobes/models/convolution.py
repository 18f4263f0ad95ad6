"""Branchformer's gating unit and the convolutional front end, from one frame up."""

from speechbrain.lobes.models import convolution as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.swap.following import output_frames
from robust_sb.swap.layer import PacksChildren
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in

FRONT_END_WORK = 2500  # For each value of the input, in multiply-adds or what takes as long.


@drop_in
class ConvolutionalSpatialGatingUnit(PacksChildren, stock.ConvolutionalSpatialGatingUnit):
    """Branchformer's gating unit from one frame up. SpeechBrain's needs 16 frames at kernel 31.

    Example
    -------
    >>> import torch
    >>> ConvolutionalSpatialGatingUnit(64)(torch.rand(12, 13, 64)).shape
    torch.Size([12, 13, 32])
    """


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

"""Branchformer's gating unit and the convolutional front end, from one frame up."""

from speechbrain.lobes.models import convolution as stock
from torch import Tensor

from robust_sb.conversion import drop_in
from robust_sb.following import followed, output_frames
from robust_sb.layer import Composite
from robust_sb.lengths import fill_padding
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.proxy import Proxy


@drop_in
class ConvolutionalSpatialGatingUnit(Composite, stock.ConvolutionalSpatialGatingUnit):
    """Stock's, which needs 16 frames at kernel 31, from one frame up.

    Example
    -------
    >>> import torch
    >>> ConvolutionalSpatialGatingUnit(64)(torch.rand(12, 13, 64)).shape
    torch.Size([12, 13, 32])
    """

    _bound = ("conv",)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return super()._forward_frames(fill_padding(x, num_frames), num_frames)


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

"""Branchformer from one frame up. If length-aware, it takes its lengths from the padding mask."""

from typing import Any

from speechbrain.lobes.models.transformer import Branchformer as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.encoder import EncoderLayer
from robust_sb.swap.layer import Composite
from robust_sb.swap.proxy import Proxy, bind


@drop_in
class ConvolutionBranch(Composite, stock.ConvolutionBranch):
    """The branch that holds the gating unit."""

    _bound = ("csgu",)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return super()._forward_frames(fill_padding(x, num_frames), num_frames)


@drop_in
class BranchformerEncoderLayer(EncoderLayer, stock.BranchformerEncoderLayer):
    """One layer of ``BranchformerEncoder``."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As stock."""
        x, num_frames = self._clear_padding(x, src_key_padding_mask)
        layer: Any = self
        if num_frames is not None:
            layer = Proxy(self, convolution_branch=bind(self.convolution_branch, num_frames))
        return stock.BranchformerEncoderLayer.forward(
            layer, x, src_mask, src_key_padding_mask, *args, **kwargs
        )


@drop_in
class BranchformerEncoder(Robust, stock.BranchformerEncoder):
    """Stock's, with ``fallback`` and ``length_aware``.

    Example
    -------
    >>> import torch
    >>> encoder = BranchformerEncoder(1, 16, 2, attention_type="regularMHA", csgu_linear_units=32)
    >>> encoder(torch.rand(12, 13, 16))[0].shape
    torch.Size([12, 13, 16])
    """

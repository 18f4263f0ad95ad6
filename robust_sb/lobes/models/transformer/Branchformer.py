"""Branchformer from one frame up. If length-aware, it takes its lengths from the padding mask."""

from functools import partial
from typing import Any

import torch
from speechbrain.lobes.models.transformer import Branchformer as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.packing import Packing
from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.layer import Composite
from robust_sb.swap.registry import drop_in


@drop_in
class ConvolutionBranch(Composite, stock.ConvolutionBranch):
    """The branch that holds the gating unit."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return super()._run(*frames.clean(x))

    def _packed(self, packing: Packing) -> Any:
        steps, activation = {}, self.activation
        if type(activation) is torch.nn.GELU and not torch.is_grad_enabled():
            # In place: its input is the largest tensor of the layer, and new pages are slow.
            steps["activation"] = partial(torch.ops.aten.gelu_, approximate=activation.approximate)
        return partial(self._stock.forward, self._with_packing(packing, **steps))


@drop_in
class BranchformerEncoderLayer(EncoderLayer, stock.BranchformerEncoderLayer):
    """One layer of ``BranchformerEncoder``."""


@drop_in
class BranchformerEncoder(Encoder, stock.BranchformerEncoder):
    """Stock's, with ``fallback`` and ``length_aware``.

    Example
    -------
    >>> import torch
    >>> encoder = BranchformerEncoder(1, 16, 2, attention_type="regularMHA", csgu_linear_units=32)
    >>> encoder(torch.rand(12, 13, 16))[0].shape
    torch.Size([12, 13, 16])
    """

"""Branchformer from one frame up. If length-aware, it takes its lengths from the padding mask."""

from speechbrain.lobes.models.transformer import Branchformer as stock

from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.layer import PacksChildren
from robust_sb.swap.registry import drop_in


@drop_in
class ConvolutionBranch(PacksChildren, stock.ConvolutionBranch):
    """The branch that holds the gating unit."""


@drop_in
class BranchformerEncoderLayer(EncoderLayer, stock.BranchformerEncoderLayer):
    """One layer of ``BranchformerEncoder``."""


@drop_in
class BranchformerEncoder(Encoder, stock.BranchformerEncoder):
    """SpeechBrain's ``BranchformerEncoder``, with ``fallback`` and ``length_aware``.

    Example
    -------
    >>> import torch
    >>> encoder = BranchformerEncoder(1, 16, 2, attention_type="regularMHA", csgu_linear_units=32)
    >>> encoder(torch.rand(12, 13, 16))[0].shape
    torch.Size([12, 13, 16])
    """

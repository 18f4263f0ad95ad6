"""Branchformer from one frame up. If length-aware, it takes its lengths from the padding mask."""

from functools import partial
from typing import Any

import torch
from speechbrain.lobes.models.transformer import Branchformer as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.fast.packing import Packing
from robust_sb.fast.products import linear
from robust_sb.lobes.models.convolution import ConvolutionalSpatialGatingUnit
from robust_sb.nnet.attention import RelPosMHAXL
from robust_sb.swap.encoder import Encoder, EncoderLayer, packed_attention
from robust_sb.swap.layer import Composite
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

JOINING = 10_000_000  # What the calls that join two projections cost, in multiply-adds.


@drop_in
class ConvolutionBranch(Composite, stock.ConvolutionBranch):
    """The branch that holds the gating unit."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return super()._run(*frames.clean(x))

    def _packed(self, packing: Packing) -> Any:
        steps, activation, unit = {}, self.activation, self.csgu
        is_ours = type(unit) is ConvolutionalSpatialGatingUnit and unit._takes_frames()
        if is_ours and type(activation) is torch.nn.GELU:  # Its input is the layer's largest.
            steps = {
                "activation": lambda x: x,
                "csgu": unit._packed(packing, activation.approximate),
            }
        return partial(self._stock.forward, self._with_packing(packing, **steps))


@drop_in
class BranchformerEncoderLayer(EncoderLayer, stock.BranchformerEncoderLayer):
    """One layer of ``BranchformerEncoder``."""

    def _packed_steps(self, packing: Packing, with_weights: bool) -> dict[str, Any]:
        """Without dropout, fold attention's output projection into ``merge_proj``: one product."""
        mixer, merge = self._mixer(), getattr(self, "merge_proj", None)
        last: Any = getattr(mixer, "out_proj", None)
        if not (
            type(mixer) is RelPosMHAXL
            and type(last) is type(merge) is torch.nn.Linear
            and last.weight.is_cpu
            and not (self.training or self.dropout.training or torch.is_autocast_enabled("cpu"))
            and (len(packing.sources) - 2 * last.in_features) * last.weight.numel() > JOINING
        ):
            return super()._packed_steps(packing, with_weights)
        attended, convolved = merge.weight.chunk(2, 1)
        weight = torch.cat([attended @ last.weight, convolved], 1)
        return {
            "mha_layer": packed_attention(
                Proxy(mixer, out_proj=lambda x: x), packing, with_weights
            ),
            "merge_proj": partial(linear, weight=weight, bias=merge.bias + attended @ last.bias),
        }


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

"""Conformer whose convolution does not read the padding when it is length-aware."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from speechbrain.lobes.models.transformer import Conformer as stock
from torch import Tensor, nn

from robust_sb.compat import fork
from robust_sb.core.frames import Counts, Frames
from robust_sb.fast.channels_last import depthwise
from robust_sb.fast.packing import Packing
from robust_sb.fast.products import linear
from robust_sb.fast.selector import can_replace, is_depthwise
from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.following import bind
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import by_group
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in


@drop_in
class ConvolutionModule(Composite, stock.ConvolutionModule):
    """Conformer's convolution. If ``length_aware``, it masks its input as well as its output."""

    _bound = ("layer_norm", "bottleneck", "after_conv")

    @classmethod
    def _axis_of(cls, name: str) -> int:
        return 2 if name == "bottleneck" else 1

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        dynchunktrain_config: Any = None,
        num_frames: Counts | None = None,
    ) -> Tensor:
        self._require_frames(x)
        if num_frames is None and mask is not None and self.length_aware:
            valid = fork.valid_frames(mask.flatten(1), getattr(self, fork.SWITCH, True))
            num_frames = Frames.from_mask(valid)
        frames, conv = self._frames(x, None, num_frames), self.conv
        steps: dict[str, Any] = {}
        if dynchunktrain_config is None and can_replace(conv, x, 1) and is_depthwise(conv):
            steps["conv"] = lambda y: depthwise(y.mT, conv.weight, conv.bias, conv.padding[0]).mT
        if frames is None:
            return self._stock.forward(Proxy(self, **steps), x, mask, dynchunktrain_config)
        if dynchunktrain_config is not None:  # It then gets chunks in place of rows.
            steps["after_conv"] = self.after_conv
        x, frames = frames.clean(x)
        inner = frames.along(2)
        bottleneck = bind(self.bottleneck, self._site.child("bottleneck"), inner)
        parts = self._with_frames(frames, bottleneck=lambda y: inner.fill(bottleneck(y)), **steps)
        return self._stock.forward(parts, x, mask, dynchunktrain_config)

    def _packed(self, packing: Packing) -> Any:
        conv, (pointwise, *rest) = self.conv, self.bottleneck
        if [type(part) for part in (pointwise, *rest)] != [nn.Conv1d, nn.GLU]:
            return by_group(self, self._site, packing)

        def bottleneck(x: Tensor) -> Tensor:  # With the channels last, as they lie in memory.
            return F.glu(linear(x.mT, pointwise.weight.squeeze(2), pointwise.bias), 2).mT

        def convolve(x: Tensor, frames: Frames) -> Tensor:
            x, is_tuned = frames.fill(x), can_replace(conv, x, 1) and is_depthwise(conv)
            y = depthwise(x, conv.weight, conv.bias, conv.padding[0]) if is_tuned else conv(x.mT).mT
            return y[:, : x.size(1)] if self.causal else y

        steps = {"bottleneck": bottleneck, "conv": lambda x: packing.by_group(convolve, x.mT).mT}
        return partial(self._stock.forward, self._with_packing(packing, causal=False, **steps))


@drop_in
class ConformerEncoderLayer(EncoderLayer, stock.ConformerEncoderLayer):
    """One layer of ``ConformerEncoder``."""


@drop_in
class ConformerEncoder(Encoder, stock.ConformerEncoder):
    """SpeechBrain's ``ConformerEncoder``, with ``length_aware``."""

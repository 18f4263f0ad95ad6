"""Conformer whose convolution does not read the padding when it is length-aware."""

from typing import Any

from speechbrain.lobes.models.transformer import Conformer as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding, mask_to_num_frames
from robust_sb.kernels.convolution import depthwise
from robust_sb.kernels.dispatch import can_replace, is_depthwise
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.encoder import EncoderLayer
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy


@drop_in
class ConvolutionModule(Layer, stock.ConvolutionModule):
    """Stock's. If ``length_aware``, it masks before the depthwise convolution as well as after."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        dynchunktrain_config: Any = None,
    ) -> Tensor:
        """As stock."""
        self._require_frames(x)
        steps: dict[str, Any] = {}
        if mask is not None and self.length_aware:
            true_is_padding = getattr(self, "masked_false_or_true", True)  # SummaryMixing's switch.
            num_frames = mask_to_num_frames(mask.flatten(1), true_is_padding)
            x = fill_padding(x, num_frames)
            steps["bottleneck"] = lambda y: fill_padding(self.bottleneck(y), num_frames, 2)
        conv = self.conv
        if dynchunktrain_config is None and can_replace(conv, x, 1) and is_depthwise(conv):
            steps["conv"] = lambda y: depthwise(y.mT, conv.weight, conv.bias, conv.padding[0]).mT
        module = Proxy(self, **steps) if steps else self
        return stock.ConvolutionModule.forward(module, x, mask, dynchunktrain_config)


@drop_in
class ConformerEncoderLayer(EncoderLayer, stock.ConformerEncoderLayer):
    """One layer of ``ConformerEncoder``."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As stock."""
        x, _ = self._clear_padding(x, src_key_padding_mask)
        return stock.ConformerEncoderLayer.forward(
            self, x, src_mask, src_key_padding_mask, *args, **kwargs
        )


@drop_in
class ConformerEncoder(Robust, stock.ConformerEncoder):
    """Stock's, with ``length_aware``."""

"""Conformer whose convolution does not read the padding when it is length-aware."""

from typing import Any

from speechbrain.lobes.models.transformer import Conformer as stock
from torch import Tensor

from robust_sb.conversion import Robust, drop_in
from robust_sb.layer import Layer
from robust_sb.lengths import fill_padding, mask_to_num_frames
from robust_sb.lobes.models.transformer._encoder_layer import EncoderLayer
from robust_sb.proxy import Proxy


@drop_in
class ConvolutionModule(Layer, stock.ConvolutionModule):
    """Stock's. If ``length_aware``, it masks before the depthwise convolution as well as after."""

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """As stock."""
        self._require_frames(x)
        module: Any = self
        if mask is not None and self.length_aware:
            num_frames = mask_to_num_frames(mask.flatten(1))
            x = fill_padding(x, num_frames)
            module = Proxy(
                self, bottleneck=lambda y: fill_padding(self.bottleneck(y), num_frames, 2)
            )
        return stock.ConvolutionModule.forward(module, x, mask, *args, **kwargs)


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

"""The Transformer encoder, whose ``ffn_type="1dcnn"`` convolves over time."""

from typing import Any

from speechbrain.lobes.models.transformer import Transformer as stock
from torch import Tensor

from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.encoder import EncoderLayer
from robust_sb.swap.following import followed
from robust_sb.swap.proxy import Proxy


@drop_in
class TransformerEncoderLayer(EncoderLayer, stock.TransformerEncoderLayer):
    """One layer of ``TransformerEncoder``."""

    def forward(  # type: ignore[override]
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As stock."""
        src, num_frames = self._clear_padding(src, src_key_padding_mask)
        layer: Any = self
        if num_frames is not None:
            layer = Proxy(self, pos_ffn=followed(self.pos_ffn, num_frames))
        return stock.TransformerEncoderLayer.forward(
            layer, src, src_mask, src_key_padding_mask, *args, **kwargs
        )


@drop_in
class TransformerEncoder(Robust, stock.TransformerEncoder):
    """Stock's, with ``fallback`` and ``length_aware``."""

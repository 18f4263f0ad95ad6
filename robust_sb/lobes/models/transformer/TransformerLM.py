"""The Transformer language model, whose padding mask hides token 0 wherever it stands."""

from functools import partial
from typing import Any

from speechbrain.lobes.models.transformer import TransformerLM as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.swap.conversion import Robust
from robust_sb.swap.given import parameters
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in


@drop_in
class TransformerLM(Robust, stock.TransformerLM):
    """The language model. It looks only backwards, so its mask is not taken for lengths."""

    def forward(self, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        model: Any = self
        if self.num_encoder_layers > 0 and "num_frames" in parameters(self.encoder):
            model = Proxy(self, encoder=partial(self.encoder, num_frames=Frames.of(src)))
        return self._stock.forward(model, src, *args, **kwargs)

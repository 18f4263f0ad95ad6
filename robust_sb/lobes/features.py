"""Feature extractors that give an utterance the same features in any batch."""

from typing import TYPE_CHECKING, Any

from speechbrain.lobes import features as stock
from torch import Tensor

from robust_sb.swap.conversion import drop_in
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy, bind


class _Extractor(Layer):
    if TYPE_CHECKING:
        compute_STFT: Any

    def forward(  # type: ignore[override]
        self,
        wav: Tensor,
        lengths: Tensor | None = None,
        num_frames: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """As stock. If ``length_aware``, ``lengths`` or sample counts end each row."""
        num_samples = self._frames(wav, lengths, num_frames)
        if num_samples is None:
            return self._stock_forward(wav, **kwargs)
        frames = self.output_frames(num_samples)
        steps = {
            name: bind(getattr(self, name), frames)
            for name in ("compute_fbanks", "compute_deltas", "context_window")
        }
        proxy = Proxy(self, compute_STFT=bind(self.compute_STFT, num_samples), **steps)
        return type(self)._stock_forward(proxy, wav, **kwargs)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` samples give."""
        return self.compute_STFT.output_frames(num_frames)


@drop_in
class Fbank(_Extractor, stock.Fbank):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""


@drop_in
class MFCC(_Extractor, stock.MFCC):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""

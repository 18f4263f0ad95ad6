"""Feature extractors that give an utterance the same features in any batch."""

from typing import TYPE_CHECKING, Any

from speechbrain.lobes import features as stock
from torch import Tensor

from robust_sb.conversion import drop_in
from robust_sb.layer import Layer
from robust_sb.proxy import Proxy, bind


class _Extractor(Layer):
    if TYPE_CHECKING:
        compute_STFT: Any

    def forward(
        self, wav: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, ``lengths`` or sample counts end each row."""
        return super().forward(wav, lengths, num_frames)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` samples give."""
        return self.compute_STFT.output_frames(num_frames)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        frames = self.output_frames(num_frames)
        steps = {
            name: bind(getattr(self, name), frames)
            for name in ("compute_fbanks", "compute_deltas", "context_window")
        }
        proxy = Proxy(self, compute_STFT=bind(self.compute_STFT, num_frames), **steps)
        return type(self)._stock_forward(proxy, x)


@drop_in
class Fbank(_Extractor, stock.Fbank):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""


@drop_in
class MFCC(_Extractor, stock.MFCC):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""

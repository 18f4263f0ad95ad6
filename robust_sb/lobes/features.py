"""Feature extractors that give an utterance the same features in any batch."""

from typing import TYPE_CHECKING, Any

from speechbrain.lobes import features as stock
from torch import Tensor

from robust_sb.core.frames import Counts
from robust_sb.swap.following import bind
from robust_sb.swap.layer import Composite
from robust_sb.swap.registry import drop_in


class _Extractor(Composite):
    if TYPE_CHECKING:
        compute_STFT: Any

    def forward(  # type: ignore[override]
        self,
        wav: Tensor,
        lengths: Tensor | None = None,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """As stock. If ``length_aware``, ``lengths`` or sample counts end each row."""
        samples = self._frames(wav, lengths, num_frames)
        if samples is None:
            return self._stock_forward(wav, **kwargs)
        frames = samples.map(self.output_frames)
        stft = bind(self.compute_STFT, self._site.child("compute_STFT"), samples)
        y = self._stock.forward(self._with_frames(frames, compute_STFT=stft), wav, **kwargs)
        samples.record(self, frames)
        return y

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` samples give."""
        return self.compute_STFT.output_frames(num_frames)


@drop_in
class Fbank(_Extractor, stock.Fbank):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""


@drop_in
class MFCC(_Extractor, stock.MFCC):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""

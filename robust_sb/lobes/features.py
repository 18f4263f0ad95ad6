"""Feature extractors that give an utterance the same features in any batch."""

from functools import partial
from typing import TYPE_CHECKING, Any

from speechbrain.lobes import features as stock
from torch import Tensor

from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import is_plain_cpu
from robust_sb.swap.following import bind
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in

GROUP_SAMPLES = 80_000  # What one more group of rows costs.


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
        return in_groups(self, partial(self._run, **kwargs), wav, samples, GROUP_SAMPLES)

    def _run(self, wav: Tensor, samples: Frames, **kwargs: Any) -> Tensor:  # type: ignore[override]
        frames = samples.map(self.output_frames)
        stft = bind(self.compute_STFT, self._site.child("compute_STFT"), samples)
        steps = self._with_frames(frames, compute_STFT=lambda x: _one_part(stft(x)))
        y = self._stock.forward(steps, wav, **kwargs)
        samples.record(self, frames)
        return y

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` samples give."""
        return self.compute_STFT.output_frames(num_frames)


def _one_part(stft: Tensor) -> Tensor:
    """A real spectrum of the same magnitude. A CPU is slow at stock's sum over an axis of two."""
    if stft.dim() != 4 or stft.requires_grad or not is_plain_cpu(stft):
        return stft
    real, imaginary = stft.unbind(3)
    return (real * real).addcmul_(imaginary, imaginary).sqrt_().unsqueeze(3)


@drop_in
class Fbank(_Extractor, stock.Fbank):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""


@drop_in
class MFCC(_Extractor, stock.MFCC):
    """Stock's. If ``length_aware``, ``top_db``, deltas and context do not read the padding."""

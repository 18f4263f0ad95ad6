"""Feature extractors that give an utterance the same features in any batch."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from speechbrain.lobes import features as stock
from torch import Tensor

from robust_sb.compat.torch_internals import is_watched
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import is_plain_cpu
from robust_sb.processing.features import STFT
from robust_sb.swap.following import bind, for_caller
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in

WORK = 400  # For each sample, in multiply-adds or what takes as long.


class _Extractor(Composite):
    if TYPE_CHECKING:
        compute_STFT: Any
        compute_fbanks: Any

    def forward(  # type: ignore[override]
        self,
        wav: Tensor,
        lengths: Tensor | None = None,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """As stock, but ``lengths`` or sample counts end each row."""
        samples = self._frames(wav, lengths, num_frames)
        if samples is None:
            return self._stock_forward(wav, **kwargs)
        y = in_groups(self, partial(self._run, **kwargs), wav, samples, WORK)
        return for_caller(y, num_frames)

    def _run(self, wav: Tensor, samples: Frames, **kwargs: Any) -> Tensor:  # type: ignore[override]
        frames = samples.map(self.output_frames)
        stft = bind(self.compute_STFT, self._site.child("compute_STFT"), samples)
        filters = bind(self.compute_fbanks, self._site.child("compute_fbanks"), frames)
        spectra = []

        def transform(wav: Tensor) -> Tensor:
            spectra.append(stft(wav))
            return spectra[0][:0] if wav.dim() == 2 and is_plain_cpu(wav) else spectra[0]

        def weigh(power: Tensor) -> Tensor:
            """Compute the power here. Stock's sum is slow on a CPU, so it was given no rows."""
            if len(power) < len(spectra[0]):
                parts = spectra.pop()
                is_ours = type(self.compute_STFT) is STFT and not is_watched(self.compute_STFT)
                squares = parts.square_() if is_ours and not parts.requires_grad else parts.square()
                power = torch.add(*squares.unbind(-1))
            return filters(power)

        steps = self._with_frames(frames, compute_STFT=transform, compute_fbanks=weigh)
        return self._stock.forward(steps, wav, **kwargs)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return self.compute_STFT.output_frames(num_frames)


@drop_in
class Fbank(_Extractor, stock.Fbank):
    """Filterbank features. If ``length_aware``, ``top_db``, deltas and context read no padding."""


@drop_in
class MFCC(_Extractor, stock.MFCC):
    """Cepstral features. If ``length_aware``, ``top_db``, deltas and context read no padding."""

"""Feature steps that read only each row's own frames when they are length-aware."""

from typing import Any

import torch
from speechbrain.processing import features as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding, inside_lengths
from robust_sb.core.padding import Geometry, frames_after, frames_for_stock, hold_last_frame, pad
from robust_sb.nnet.pooling import masked_mean, safe_sqrt
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy


@drop_in
class STFT(Layer, stock.STFT):
    """Stock's, from one sample up in every ``pad_mode``."""

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        num_frames, geometry = self._frames(x, lengths, num_frames), self._geometry()
        needed = frames_for_stock(geometry)
        if needed == 1 and geometry.mode == "constant":
            return self._stock_forward(x if num_frames is None else fill_padding(x, num_frames))
        self._require_frames(x)
        self._report_short(x, num_frames, needed, f"pads with fallback='{self.fallback}'")
        x = pad(x, 1, geometry, self.fallback, num_frames)
        return stock.STFT.forward(Proxy(self, center=False), x)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` samples give."""
        return frames_after(num_frames, self._geometry())

    def _geometry(self) -> Geometry:
        margin = self.n_fft // 2 if self.center else 0
        return Geometry(margin, margin, self.n_fft, self.hop_length, self.pad_mode)


@drop_in
class Filterbank(Layer, stock.Filterbank):
    """Stock's. If ``length_aware``, ``top_db`` counts from the peak of the row's own frames."""

    def forward(
        self, spectrogram: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        return super().forward(spectrogram, lengths, num_frames)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return self._stock_forward(fill_padding(x, num_frames))


@drop_in
class Deltas(Layer, stock.Deltas):
    """Stock's. If ``length_aware``, each row is continued by its own last frame."""

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return self._stock_forward(hold_last_frame(fill_padding(x, num_frames), num_frames))


@drop_in
class ContextWindow(Layer, stock.ContextWindow):
    """Stock's. If ``length_aware``, the context past a row's end is zero."""

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return self._stock_forward(fill_padding(x, num_frames))


@drop_in
class InputNormalization(Layer, stock.InputNormalization):
    """Stock's, finite for rows of one frame or none. ``length_aware`` makes the counts exact."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        *args: Any,
        num_frames: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """As stock."""
        self._require_frames(x)
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is not None:
            x, lengths = fill_padding(x, num_frames), inside_lengths(num_frames, x.size(1))
        elif lengths is None:
            lengths = torch.ones(x.size(0), device=x.device)
        # Statistics of no frames at all would be NaN, and would stay in the running ones.
        lengths = torch.where((lengths == 0).all(), 0.75 / x.size(1), lengths)
        return self._stock_forward(x, lengths, *args, **kwargs)

    def _compute_current_stats(self, x: Tensor, *where: Any) -> tuple[Tensor, Tensor]:
        if not where:  # Early SpeechBrain 1.0 passes one row's frames, and no mask.
            if len(x) > 1:
                return super()._compute_current_stats(x)
            mean = x.detach().sum(0) * self.mean_norm
            return mean, torch.ones_like(mean)
        mask, dim = where
        if dim != 1:
            return super()._compute_current_stats(x, mask, dim)
        num_frames = mask.flatten(1).sum(1)
        mean = masked_mean(x, num_frames)
        variance = masked_mean(fill_padding(x - mean, num_frames).square(), num_frames)
        return mean.squeeze(1), safe_sqrt(variance, 1.0).squeeze(1)

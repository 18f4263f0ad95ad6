"""Feature steps that read only each row's own frames when they are length-aware."""

from contextlib import suppress
from typing import Any

import torch
from speechbrain.processing import features as stock
from torch import Tensor

from robust_sb.compat.torch_internals import KnowsItsOriginal
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import along, as_tensor, is_capturing, upload
from robust_sb.core.padding import Geometry, frames_after, frames_for_stock
from robust_sb.nnet.pooling import safe_sqrt
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

_STATISTICS = ("count", "glob_mean", "glob_std")


@drop_in
class STFT(Layer, stock.STFT):
    """SpeechBrain's ``STFT``, from one sample up in every ``pad_mode``."""

    def _route(self, x: Tensor, frames: Frames | None) -> Tensor:
        geometry = self._geometry()
        if (needed := frames_for_stock(geometry)) == 1 and geometry.mode == "constant":
            return self._stock_forward(x if frames is None else frames.fill(x))
        self._require_frames(x)
        self._report_short(x, frames, needed, f"pads with fallback='{self.fallback}'")
        x = (frames or Frames.of(x)).pad(x, geometry, self.fallback)
        return self._stock.forward(Proxy(self, center=False), x)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return frames_after(num_frames, self._geometry())

    def _geometry(self) -> Geometry:
        margin = self.n_fft // 2 if self.center else 0
        return Geometry(margin, margin, self.n_fft, self.hop_length, self.pad_mode)


@drop_in
class Filterbank(Layer, stock.Filterbank):
    """Mel filters. If ``length_aware``, ``top_db`` counts from the peak of a row's own frames."""

    def forward(
        self, spectrogram: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        return super().forward(spectrogram, lengths, num_frames)

    def _run(self, x: Tensor, frames: Frames) -> Tensor:
        if not (self.freeze and self.log_mel and x.dim() == 3):
            return self._stock_forward(frames.fill(x))

        def in_decibels(bands: Tensor) -> Tensor:  # There are fewer bands than bins to fill.
            return self._amplitude_to_DB(frames.fill(bands))

        return self._stock.forward(Proxy(self, _amplitude_to_DB=in_decibels), x)


@drop_in
class Deltas(Layer, stock.Deltas):
    """SpeechBrain's Deltas. If ``length_aware``, each row is continued by its own last frame."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:
        return self._stock_forward(frames.hold_last(frames.fill(x)))


@drop_in
class ContextWindow(Layer, stock.ContextWindow):
    """SpeechBrain's ContextWindow. If ``length_aware``, the context past a row's end is zero."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:
        return self._stock_forward(frames.fill(x))


@drop_in
class InputNormalization(KnowsItsOriginal, Layer, stock.InputNormalization):
    """Normalisation that is finite for rows of one frame or none, and exact if ``length_aware``.

    Global statistics follow the input to its device, and leave out rows that are not finite.
    """

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        *args: Any,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self._require_frames(x)
        frames, given = self._frames(x, lengths, num_frames), x
        if frames is not None:
            # A quarter of a frame less gives the count whether a release rounds it or rounds it up.
            x, lengths = frames.fill(x), (frames.counts - 0.25).clamp(min=0) / x.size(1)
            if self.norm_type == "batch" and not self.training:
                self._site.warn_shared_statistics(self)
        lengths = torch.ones(x.size(0), device=x.device) if lengths is None else as_tensor(lengths)
        # Statistics of no frames at all would be NaN, and would stay in the running ones.
        lengths = upload(torch.where((lengths == 0).all(), 0.75 / x.size(1), lengths), x.device)
        if self.norm_type == "global" and not is_capturing():
            y = self._normalise_globally(x, lengths, args, kwargs)
        else:
            y = self._stock_forward(x, lengths, *args, **kwargs)
        if frames is not None and getattr(self, "avoid_padding_norm", False):
            return torch.where(along(frames.mask(x), x, 1), y, given)
        return y

    def _reads_padding(self) -> bool:
        return self.norm_type != "global" or self.training

    def _normalise_globally(self, x: Tensor, lengths: Tensor, args: Any, kwargs: Any) -> Tensor:
        self.glob_mean: Tensor = self.glob_mean.to(x.device)
        self.glob_std: Tensor = self.glob_std.to(x.device)
        epoch = kwargs.get("epoch", args[-1] if args else None)
        is_late = isinstance(epoch, int) and epoch >= self.update_until_epoch
        is_empty = self.glob_mean.numel() == 0
        is_unset = is_empty or not self.glob_std.is_floating_point()  # 1.0.0 starts from a 0.
        if (is_empty and is_late) or (is_unset and not self.training):
            raise RuntimeError(
                f"{self._path} has no global statistics (glob_mean and glob_std): they were never "
                "loaded or collected. Add it to the checkpointer's recoverables or the "
                "pretrainer's loadables, or run it in training mode first."
            )
        if is_late or not self.training:
            return self._stock_forward(x, lengths, *args, **kwargs)
        finite = x.detach().flatten(1).sum(1, dtype=torch.float32).isfinite()
        if finite.all():
            y = self._stock_forward(x, lengths, *args, **kwargs)
        else:
            self._warn_once("not finite", "left rows with NaN or infinity out of its statistics.")
            y = x.clone()
            if finite.any():
                y[finite] = self._stock_forward(x[finite], lengths[finite], *args, **kwargs)
            else:
                self._update_from_other_processes(x)
        if self._original is not None:  # DataParallel throws its replicas away.
            vars(self._original).update({name: vars(self)[name] for name in _STATISTICS})
        return y

    def _update_from_other_processes(self, x: Tensor) -> None:
        """Take part in stock's exchange of statistics with no frames, since the others wait."""
        if not hasattr(stock, "combine_gaussian_statistics_distributed"):
            return  # Early releases exchange nothing.
        nothing = 0, *stock.gaussian_statistics(torch.zeros_like(x), dim=(0, self.length_dim))[1:]
        with suppress(ZeroDivisionError):  # No process has a frame.
            theirs = stock.combine_gaussian_statistics_distributed(nothing)
            ours = (self.count, self.glob_mean, self.glob_std.square()) if self.count else nothing
            count, mean, variance = stock.combine_gaussian_statistics(ours, theirs)
            self.__dict__.update(count=count, glob_mean=mean, glob_std=variance.sqrt())

    def _compute_current_stats(self, x: Tensor, *where: Any) -> tuple[Tensor, Tensor]:
        if not where:  # Early SpeechBrain 1.0 passes one row's frames, and no mask.
            if len(x) > 1:
                return super()._compute_current_stats(x)
            mean = x.detach().sum(0) * self.mean_norm
            return mean, torch.ones_like(mean)
        mask, dim = where
        if dim != 1:
            return super()._compute_current_stats(x, mask, dim)
        count = mask.sum(1, keepdim=True).clamp(min=1)
        wide = torch.where(mask, x, 0).to(torch.promote_types(x.dtype, torch.float32))
        mean = wide.sum(1, keepdim=True) / count
        variance = ((wide - mean) * mask).square().sum(1, keepdim=True) / count
        return mean.squeeze(1).to(x.dtype), safe_sqrt(variance, 1.0).squeeze(1).to(x.dtype)

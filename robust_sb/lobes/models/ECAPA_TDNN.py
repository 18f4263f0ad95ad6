"""ECAPA-TDNN from one frame up. Inside the model, tensors are ``[batch, channels, time]``."""

from typing import Any

import torch
import torch.nn.functional as F
from speechbrain.lobes.models import ECAPA_TDNN as stock
from torch import Tensor

from robust_sb.compat.torch_internals import is_watched, parts_of
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor, frame_mask, full_frames, is_capturing, upload
from robust_sb.nnet import CNN, normalization
from robust_sb.swap import routes
from robust_sb.swap.following import for_caller
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import can_skip_padding, in_groups
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in


@drop_in
class Conv1d(CNN.Conv1d, stock.Conv1d):
    """ECAPA's own ``Conv1d``, which does not transpose."""


@drop_in
class BatchNorm1d(normalization.BatchNorm1d, stock.BatchNorm1d):
    """ECAPA's own ``BatchNorm1d``, which does not transpose."""


class _ChannelsFirst(Composite):
    _time_dim = 2


@drop_in
class TDNNBlock(_ChannelsFirst, stock.TDNNBlock):
    """Convolution, activation and normalisation."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:
        if not self._gains_by_joining(x, frames):
            return super()._run(x, frames)

        def on_row(row: Tensor) -> Tensor:
            parts = self._with_frames(Frames.of(row, dim=2), dropout=_unchanged)
            return self._stock.forward(parts, row)

        y = frames.as_one_row(on_row, x)  # Dropout follows, since it draws for each row.
        done = dict.fromkeys(("conv", "activation", "norm"), _unchanged)
        return self._stock.forward(self._with_frames(frames, **done), y)

    def _gains_by_joining(self, x: Tensor, frames: Frames) -> bool:
        """Whether no step mixes frames, and the padding costs more than copying the rest does."""
        conv: Any = self.conv
        return (
            type(conv) is Conv1d
            and type(self.norm) is BatchNorm1d
            and conv.kernel_size == conv.stride == 1
            and x.is_cpu  # It copies each row by itself.
            and can_skip_padding(self, x, frames)
            and routes.route(self.activation, 2) == routes.FRAME_WISE
            and sum(frames.tolist()) < 0.9 * x.size(0) * x.size(2)
        )


def _unchanged(x: Tensor) -> Tensor:
    return x


@drop_in
class Res2NetBlock(_ChannelsFirst, stock.Res2NetBlock):
    """A cascade of ``TDNNBlock`` over groups of channels."""


class _Masking(_ChannelsFirst):
    """A layer that averages over time, and so divides by each row's length."""

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but an empty row counts as one frame, and ``length_aware`` rounds lengths."""
        self._require_frames(x)
        frames = self._frames(x, lengths, num_frames)
        is_aware = frames is not None
        if frames is not None:
            x, frames = frames.clean(x)
        else:
            lengths = as_tensor(lengths, x)
            if not is_capturing():  # Stock's mask would fix the batch size in an exported graph.
                floor = 0.5 / x.size(2)
                return self._stock_forward(x, lengths if lengths is None else lengths.clamp(floor))
            counts = full_frames(x, 2) if lengths is None else (lengths * x.size(2)).ceil()
            frames = Frames(counts, 2)

        def weights() -> tuple[Tensor, Tensor]:
            own = frame_mask(frames.counts.clamp(min=1), x.size(2)).unsqueeze(1)
            even = own.float() / own.sum(2, keepdim=True)  # Else torch 2.6 exports it as integers.
            return upload(own, x.device), upload(even, x.device)

        own, even = frames.cached(("even", x.size(2), x.device), weights)
        return self._average(x, frames if is_aware else None, own, even)

    def _average(self, x: Tensor, frames: Frames | None, own: Tensor, even: Tensor) -> Tensor:
        """``own`` marks each row's frames, and ``even`` weighs them equally."""
        raise NotImplementedError


@drop_in
class SEBlock(_Masking, stock.SEBlock):
    """Squeeze and excitation, finite on an empty row."""

    _bound = ()

    def _average(self, x: Tensor, frames: Frames | None, own: Tensor, even: Tensor) -> Tensor:
        summary = (x * even).sum(2, keepdim=True).to(x.dtype)
        return x * self.sigmoid(self.conv2(self.relu(self.conv1(summary))))


@drop_in
class AttentiveStatisticsPooling(_Masking, stock.AttentiveStatisticsPooling):
    """Attention-weighted mean and deviation, finite on an empty row."""

    def _average(self, x: Tensor, frames: Frames | None, own: Tensor, even: Tensor) -> Tensor:
        parts = self if frames is None else self._with_frames(frames)
        if not self.global_context:
            hidden = parts.tdnn(x)
        elif (self.length_aware or frames is not None) and self._has_plain_tdnn():
            hidden = self._with_context(x, frames, self._moments(x, even))
        else:
            context = self._moments(x, even).expand(-1, -1, x.size(2))
            hidden = parts.tdnn(torch.cat([x, context], dim=1))
        scores = parts.conv(parts.tanh(hidden))
        return self._moments(x, torch.where(own, scores, float("-inf")).softmax(2))

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return torch.ones_like(num_frames)

    def _has_plain_tdnn(self) -> bool:
        tdnn: Any = self.tdnn
        if is_capturing() or type(tdnn) is not TDNNBlock or is_watched(tdnn, *parts_of(tdnn)):
            return False
        inner: Any = getattr(tdnn.conv, "conv", None)
        return type(inner) is torch.nn.Conv1d and inner.weight.size(2) == inner.groups == 1

    def _with_context(self, x: Tensor, frames: Frames | None, context: Tensor) -> Tensor:
        """The context is the same in each frame, so its part of the sum is worked out once."""
        inner = self.tdnn.conv.conv
        local, shared = inner.weight.split([x.size(1), context.size(1)], 1)
        y = F.conv1d(x, local) + F.conv1d(context, shared, inner.bias)
        tdnn, conv = self.tdnn, {"conv": lambda _: y}
        parts = Proxy(tdnn, **conv) if frames is None else tdnn._with_frames(frames, **conv)
        return stock.TDNNBlock.forward(parts, x)

    def _moments(self, x: Tensor, weights: Tensor) -> Tensor:
        mean = (x * weights).sum(2, keepdim=True)
        variance = ((x - mean).square() * weights).sum(2, keepdim=True)
        return torch.cat([mean, variance.clamp(min=self.eps).sqrt()], dim=1).to(x.dtype)


class _TakesLengths(Composite):
    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, the convolutions end at each row's end too."""
        frames = self._frames(x, lengths, num_frames)
        if frames is None:
            return self._stock_forward(x, as_tensor(lengths, x))
        return for_caller(self._run_padded(x, frames), num_frames)

    def _run_padded(self, x: Tensor, frames: Frames) -> Tensor:
        return self._run(*frames.clean(x))


@drop_in
class SERes2NetBlock(_ChannelsFirst, _TakesLengths, stock.SERes2NetBlock):
    """One of the model's main blocks."""


@drop_in
class ECAPA_TDNN(_TakesLengths, stock.ECAPA_TDNN):
    """SpeechBrain's speaker embedding model, with ``fallback`` and ``length_aware``.

    Example
    -------
    >>> model = ECAPA_TDNN(8, lin_neurons=4, channels=[16, 16, 16, 16, 48]).eval()
    >>> model(torch.rand(2, 1, 8)).shape
    torch.Size([2, 1, 4])
    """

    _bound = ("blocks", "mfa", "asp")

    @classmethod
    def _axis_of(cls, name: str) -> int:
        return 2

    def _run_padded(self, x: Tensor, frames: Frames) -> Tensor:
        return in_groups(self, super()._run_padded, x, frames)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return torch.ones_like(num_frames)

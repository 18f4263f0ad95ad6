"""ECAPA-TDNN from one frame up. Inside the model, tensors are ``[batch, channels, time]``."""

import torch
from speechbrain.lobes.models import ECAPA_TDNN as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding, frame_mask, full_frames, is_capturing
from robust_sb.nnet import CNN, normalization
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.layer import Composite, Layer


@drop_in
class Conv1d(CNN.Conv1d, stock.Conv1d):
    """ECAPA's own ``Conv1d``, which does not transpose."""


@drop_in
class BatchNorm1d(normalization.BatchNorm1d, stock.BatchNorm1d):
    """ECAPA's own ``BatchNorm1d``, which does not transpose."""


class _ChannelsFirst(Layer):
    def _find_time_dim(self) -> int:
        return 2


@drop_in
class TDNNBlock(_ChannelsFirst, Composite, stock.TDNNBlock):
    """Convolution, activation and normalisation."""

    _bound = ("conv",)


@drop_in
class Res2NetBlock(_ChannelsFirst, Composite, stock.Res2NetBlock):
    """A cascade of ``TDNNBlock`` over groups of channels."""

    _bound = ("blocks",)


class _Masking(_ChannelsFirst):
    """A layer that averages over time, and so divides by each row's length."""

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock, but an empty row counts as one frame, and ``length_aware`` rounds lengths."""
        self._require_frames(x)
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is None:
            if not is_capturing():  # Stock's mask would fix the batch size in an exported graph.
                floor = 0.5 / x.size(2)
                return self._stock_forward(x, lengths if lengths is None else lengths.clamp(floor))
            num_frames = full_frames(x, 2) if lengths is None else (lengths * x.size(2)).ceil()
        else:
            x = fill_padding(x, num_frames, 2)
        own = frame_mask(num_frames.clamp(min=1), x.size(2)).unsqueeze(1)
        return self._forward_masked(x, own, own / own.sum(2, keepdim=True))

    def _forward_masked(self, x: Tensor, own: Tensor, even: Tensor) -> Tensor:
        """``own`` marks each row's frames, and ``even`` weighs them equally."""
        raise NotImplementedError


@drop_in
class SEBlock(_Masking, stock.SEBlock):
    """Squeeze and excitation, finite on an empty row."""

    def _forward_masked(self, x: Tensor, own: Tensor, even: Tensor) -> Tensor:
        summary = (x * even).sum(2, keepdim=True).to(x.dtype)
        return x * self.sigmoid(self.conv2(self.relu(self.conv1(summary))))


@drop_in
class AttentiveStatisticsPooling(_Masking, stock.AttentiveStatisticsPooling):
    """Attention-weighted mean and deviation, finite on an empty row."""

    def _forward_masked(self, x: Tensor, own: Tensor, even: Tensor) -> Tensor:
        seen = x
        if self.global_context:
            seen = torch.cat([x, self._moments(x, even).expand(-1, -1, x.size(2))], dim=1)
        scores = self.conv(self.tanh(self.tdnn(seen)))
        return self._moments(x, torch.where(own, scores, float("-inf")).softmax(2))

    def _moments(self, x: Tensor, weights: Tensor) -> Tensor:
        mean = (x * weights).sum(2, keepdim=True)
        variance = ((x - mean).square() * weights).sum(2, keepdim=True)
        return torch.cat([mean, variance.clamp(min=self.eps).sqrt()], dim=1).to(x.dtype)


class _TakesLengths(Composite):
    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, the convolutions end at each row's end too."""
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is None:
            return self._stock_forward(x, lengths)
        return self._forward_frames(x, num_frames)


@drop_in
class SERes2NetBlock(_ChannelsFirst, _TakesLengths, stock.SERes2NetBlock):
    """One of the model's main blocks."""

    _bound = ("shortcut", "tdnn1", "res2net_block", "se_block")


@drop_in
class ECAPA_TDNN(_TakesLengths, stock.ECAPA_TDNN):
    """Stock's speaker embedding model, with ``fallback`` and ``length_aware``.

    Example
    -------
    >>> model = ECAPA_TDNN(8, lin_neurons=4, channels=[16, 16, 16, 16, 48]).eval()
    >>> model(torch.rand(2, 1, 8)).shape
    torch.Size([2, 1, 4])
    """

    _bound = ("blocks", "mfa", "asp")

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """One embedding for each row."""
        return torch.ones_like(num_frames)

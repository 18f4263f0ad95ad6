"""Recurrent layers whose backward direction starts at each row's own end."""

from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import RNN as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding
from robust_sb.core.padding import extend, hold_last_frame, take_frames
from robust_sb.nnet.normalization import lacks_statistics, normalize_single
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy, bind


class _Packed(Layer):
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        hx: Any = None,
        lengths: Tensor | None = None,
        num_frames: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """As stock, but an empty row runs one step, and ``length_aware`` rounds the lengths."""
        self._require_frames(x)
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is not None:
            x, lengths = fill_padding(x, num_frames), (num_frames + 0.5) / x.size(1)
        if lengths is None:
            return self._stock_forward(x, hx)
        # Stock truncates lengths * time, and packing refuses a count of 0.
        y, state = self._stock_forward(x, hx, lengths.clamp(min=1.5 / x.size(1)))
        return (y if num_frames is None else extend(y, 1, x.size(1))), state


@drop_in
class RNN(_Packed, stock.RNN):
    """Stock's, with exact lengths and empty rows."""


@drop_in
class LSTM(_Packed, stock.LSTM):
    """Stock's, with exact lengths and empty rows."""


@drop_in
class GRU(_Packed, stock.GRU):
    """Stock's, with exact lengths and empty rows."""


def _reverse(x: Tensor, num_frames: Tensor) -> Tensor:
    last = num_frames.unsqueeze(1) - 1
    return take_frames(x, 1, (last - torch.arange(x.size(1), device=x.device)).clamp(min=0))


class _LightLayer(Layer):
    if TYPE_CHECKING:
        bidirectional: bool
        norm: Any

    def forward(  # type: ignore[override]
        self, x: Tensor, hx: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. With ``num_frames``, each row's last output is repeated over its padding."""
        if torch.jit.is_scripting():
            return self._stock_forward(x, hx)
        else:
            return self._run(x, hx, num_frames)

    def _run(self, x: Tensor, hx: Tensor | None, num_frames: Tensor | None) -> Tensor:
        run = type(self)._stock_forward
        if num_frames is None:
            return run(Proxy(self, norm=self._norm) if x.size(1) == 1 else self, x, hx)
        one_way = Proxy(self, norm=self._norm, bidirectional=False)
        x = fill_padding(x, num_frames)
        if self.bidirectional:
            ahead, back = run(one_way, torch.cat([x, _reverse(x, num_frames)]), hx).chunk(2)
            y = torch.cat([ahead, _reverse(back, num_frames)], dim=2)
        else:
            y = run(one_way, x, hx)
        return hold_last_frame(y, num_frames)  # Stock reads the final state from the last frame.

    def _norm(self, x: Tensor) -> Tensor:
        return normalize_single(self.norm, x) if lacks_statistics(self.norm, x) else self.norm(x)


@drop_in
class LiGRU_Layer(_LightLayer, stock.LiGRU_Layer):
    """One layer of ``LiGRU``."""


@drop_in
class SLiGRU_Layer(_LightLayer, stock.SLiGRU_Layer):
    """One layer of ``SLiGRU``."""


class _Light(Layer):
    if TYPE_CHECKING:
        rnn: Any

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        num_frames: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        self._require_frames(x)
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is None:
            return self._stock_forward(x, hx)
        if torch.jit.is_scripting():
            raise RuntimeError("This layer takes no lengths under TorchScript. Use torch.compile.")
        else:
            return type(self)._stock_forward(Proxy(self, rnn=bind(self.rnn, num_frames)), x, hx)


@drop_in
class LiGRU(_Light, stock.LiGRU):
    """Stock's, and it takes lengths."""


@drop_in
class SLiGRU(_Light, stock.SLiGRU):
    """Stock's, and it takes lengths."""

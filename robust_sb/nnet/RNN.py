"""Recurrent layers whose backward direction starts at each row's own end."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from speechbrain.nnet import RNN as stock
from torch import Tensor

from robust_sb.core.context import setting
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor
from robust_sb.core.padding import take_frames
from robust_sb.ragged.relative import unwrap_ragged, with_frames
from robust_sb.ragged.rules.recurrent import SAVES_MEMORY
from robust_sb.ragged.tensor import holds_ragged, plain
from robust_sb.swap.batch_norm import normalise, on_own_rows
from robust_sb.swap.conversion import Robust
from robust_sb.swap.layer import Composite, Layer
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in
from robust_sb.swap.statistics import holds_batch_statistics


class _Recurrent(Layer):
    if TYPE_CHECKING:
        rnn: Any

    def _reads_padding(self) -> bool:
        return getattr(self, "bidirectional", False) or getattr(self.rnn, "bidirectional", False)


class _Packed(_Recurrent):
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        hx: Any = None,
        lengths: Tensor | None = None,
        num_frames: Counts | None = None,
    ) -> tuple[Tensor, Any]:
        """As stock, but an empty row runs one step, and ``length_aware`` rounds the lengths."""
        self._require_frames(x)
        frames = self._frames(x, lengths, num_frames)
        is_narrowed = isinstance(self.rnn, torch.nn.LSTM) and torch.is_autocast_enabled("cpu")
        if frames is not None and lengths is not None and is_narrowed:
            with torch.autocast("cpu", enabled=False):  # Stock packs these rows, and gives fp32.
                return self.forward(x.to(self.rnn.weight_ih_l0.dtype), hx, lengths, frames)
        if frames is not None and not frames.are_all(x.size(1)):
            with setting(SAVES_MEMORY, lengths is not None):
                y, state = self._stock_forward(with_frames(x, frames), hx)
            return frames.fill(plain(y)), plain(state)
        if frames is not None or lengths is None:
            return self._stock_forward(x, hx)
        # Stock truncates lengths * time, and packing refuses a count of 0.
        return self._stock_forward(x, hx, as_tensor(lengths).clamp(min=1.5 / x.size(1)))


@drop_in
class RNN(_Packed, stock.RNN):
    """SpeechBrain's ``RNN``, with exact lengths and empty rows."""


@drop_in
class LSTM(_Packed, stock.LSTM):
    """SpeechBrain's ``LSTM``, with exact lengths and empty rows."""


@drop_in
class GRU(_Packed, stock.GRU):
    """SpeechBrain's ``GRU``, with exact lengths and empty rows."""


def _reverse(x: Tensor, frames: Frames) -> Tensor:
    last = frames.on(x.device).unsqueeze(1) - 1
    return take_frames(x, 1, (last - torch.arange(x.size(1), device=x.device)).clamp(min=0))


class _LightLayer(Layer):
    if TYPE_CHECKING:
        bidirectional: bool
        norm: Any

    def forward(  # type: ignore[override]
        self, x: Tensor, hx: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock. With ``num_frames``, each row's last output is repeated over its padding."""
        if torch.jit.is_scripting():
            return self._stock_forward(x, hx)
        else:
            frames = None if num_frames is None else self._frames_of(x, None, num_frames)
            if frames is not None:
                return self._run(x, frames, hx)
            parts = Proxy(self, norm=partial(normalise, self.norm)) if x.size(1) == 1 else self
            return self._stock.forward(parts, x, hx)

    def _run(self, x: Tensor, frames: Frames, hx: Tensor | None = None) -> Tensor:
        norm = self.norm
        if holds_batch_statistics(norm):
            rows = frames
            if self.bidirectional:  # Both directions run as one batch.
                rows = frames.cached("twice", lambda: Frames(frames.counts.repeat(2)))
            norm = partial(on_own_rows, norm, frames=rows, size=x.size(1))
        run, one_way = self._stock.forward, Proxy(self, norm=norm, bidirectional=False)
        x = frames.fill(x)
        if self.bidirectional:
            ahead, back = run(one_way, torch.cat([x, _reverse(x, frames)]), hx).chunk(2)
            y = torch.cat([ahead, _reverse(back, frames)], dim=2)
        else:
            y = run(one_way, x, hx)
        return frames.hold_last(y)  # Stock reads the final state from the last frame.


@drop_in
class LiGRU_Layer(_LightLayer, stock.LiGRU_Layer):
    """One layer of ``LiGRU``."""


@drop_in
class SLiGRU_Layer(_LightLayer, stock.SLiGRU_Layer):
    """One layer of ``SLiGRU``."""


class _Light(_Recurrent, Composite):
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        num_frames: Counts | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        self._require_frames(x)
        if torch.jit.is_scripting():
            self._refuse_scripted_counts(x, lengths, num_frames)
            return self._stock_forward(x, hx)
        else:
            frames = self._frames(x, lengths, num_frames)
            return self._stock_forward(x, hx) if frames is None else self._run(x, frames, hx)


@drop_in
class LiGRU(_Light, stock.LiGRU):
    """SpeechBrain's ``LiGRU``, with a ``lengths`` argument."""


@drop_in
class SLiGRU(_Light, stock.SLiGRU):
    """SpeechBrain's ``SLiGRU``, with a ``lengths`` argument."""


@drop_in
class AttentionalRNNDecoder(Robust, stock.AttentionalRNNDecoder):
    """The recurrent decoder. Its attention masks by ``wav_len``, so it stays batched."""

    _unwraps_ragged = True

    def forward(self, inp_tensor: Tensor, enc_states: Tensor, wav_len: Tensor) -> Any:
        is_exact = self.length_aware or (self._is_unset and holds_ragged(enc_states))
        inp_tensor, (enc_states, wav_len) = plain(inp_tensor), unwrap_ragged(enc_states, wav_len)
        if is_exact:  # Stock weighs the padding by 0, which would keep a NaN there.
            enc_states = Frames.of(enc_states, wav_len).fill(enc_states)
        return super().forward(inp_tensor, enc_states, as_tensor(wav_len, enc_states))

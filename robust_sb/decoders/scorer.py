"""The CTC scorer of joint CTC/attention search."""

from typing import Any

import torch
from speechbrain.decoders import scorer as stock
from speechbrain.decoders.ctc import CTCPrefixScore
from torch import Tensor

from robust_sb.compat.upstream import check_names
from robust_sb.core.lengths import frame_mask
from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


@drop_in
class CTCScorer(Robust, stock.CTCScorer):
    """SpeechBrain's ``CTCScorer`` for any blank index, any lengths and a prefix of any length.

    A prefix with more tokens than frames is impossible and is scored so. With
    ``length_aware=True``, each row gets its own ``ctc_window_size`` window, where stock takes one
    window around the attention peaks of the whole batch.
    """

    def _configure(self, fallback: str, length_aware: bool) -> None:
        check_names(CTCPrefixScore)
        super()._configure(fallback, length_aware)

    def reset_mem(self, x: Tensor, enc_lens: Tensor) -> None:
        """Start on encoder states ``x``, of which each row has ``enc_lens`` frames."""
        if enc_lens.shape != x.shape[:1] or not ((enc_lens >= 0) & (enc_lens <= x.size(1))).all():
            raise ValueError(
                f"enc_lens is {enc_lens.tolist()}, but must hold one frame count from 0 to "
                f"{x.size(1)} for each of {len(x)} rows."
            )
        by_row = self.length_aware and self.ctc_window_size != 0
        kind = _PrefixScoreByRow if by_row else _PrefixScore
        settings = self.blank_index, self.eos_index, self.ctc_window_size
        self.ctc_score = kind(self.softmax(self.ctc_fc(x)), enc_lens, *settings)

    def permute_mem(self, memory: Any, index: Tensor) -> Any:
        """Keep the states of the ``[batch, beam]`` candidates in ``index``."""
        return self.ctc_score.permute_mem(memory, index)


class _PrefixScore(CTCPrefixScore):
    """SpeechBrain's prefix scores, with every frame of padding a certain blank."""

    prefix_length: int

    def __init__(self, x: Tensor, enc_lens: Tensor, *settings: int) -> None:
        # Stock needs the longest row to fill the batch, and a last frame in every row.
        time = max(int(enc_lens.max()), 1)
        x = torch.nn.functional.pad(x, (0, 0, 0, time - x.size(1)))
        super().__init__(x, enc_lens.clamp(min=1), *settings)

        padding = ~frame_mask(enc_lens, time).T
        token_scores, blank_scores = self.x.detach()
        token_scores[padding] = self.minus_inf
        token_scores[:, :, self.blank_index][padding] = 0
        blank_scores[padding] = 0

    def forward_step(
        self,
        inp_tokens: Tensor,
        states: Any,
        candidates: Tensor | None = None,
        attn: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        if self.prefix_length + 1 >= self.max_enc_len:
            # No frame is left for another token, however long the prefix grows.
            self.prefix_length, attn = self.max_enc_len - 1, None
        return super().forward_step(inp_tokens, states, candidates, attn)


class _PrefixScoreByRow:
    """One ``_PrefixScore`` for each row, so that its window depends on no other row."""

    def __init__(self, x: Tensor, enc_lens: Tensor, *settings: int) -> None:
        self.rows = [
            _PrefixScore(*row, *settings) for row in zip(x.split(1), enc_lens.split(1), strict=True)
        ]
        self.minus_inf = self.rows[0].minus_inf

    def forward_step(
        self, inp_tokens: Tensor, states: Any, candidates: Tensor | None, attn: Tensor | None
    ) -> tuple[Tensor, Any]:
        def by_row(beams: Tensor | None) -> Any:
            return [None] * len(self.rows) if beams is None else beams.chunk(len(self.rows))

        memories = states or by_row(None)
        each = zip(by_row(inp_tokens), memories, by_row(candidates), by_row(attn), strict=True)
        results = [
            row.forward_step(tokens, state, picks, a if a is None else a[..., : row.max_enc_len])
            for row, (tokens, state, picks, a) in zip(self.rows, each, strict=True)
        ]
        scores, new_states = zip(*results, strict=True)
        return torch.cat(scores), new_states

    def permute_mem(self, memory: Any, index: Tensor) -> Any:
        return [
            row.permute_mem(state, chosen)
            for row, state, chosen in zip(self.rows, memory, index.split(1), strict=True)
        ]

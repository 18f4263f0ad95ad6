"""Greedy and beam search with an attention decoder, for rows of any length.

The loops are SpeechBrain's own and stay batched. These classes override single steps of them, to
end each row at its own step limit, or where it has no frames or no token left to pick.

* Padding, whatever it holds, is ignored. What all rows share of it does not count towards a limit.
* A row with no frames gets an empty hypothesis with a score of 0, and a warning.
* A beam whose scores hold NaN or are all -inf is dropped. A row with no other beam ends with the
  tokens that it has, and a warning names it.
* A hypothesis that reaches the step limit is cut as by stock, with a warning.
* An end token whose probability rounds to 1 is accepted, where stock's ``eos_threshold`` refuses.
* Sampling draws from one random stream for the batch, so its result depends on the batch.
* On SpeechBrain 1.0.1 and 1.0.2, beam hypotheses include the end token, as stock's do there.
"""

from collections.abc import Iterator
from typing import Any

import torch
from speechbrain.decoders import seq2seq as stock
from torch import Tensor

from robust_sb.core.dead_ends import force_token, is_dead_end, warn_of_dead_ends
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import to_lengths
from robust_sb.ragged.notices import suppress_length_warnings
from robust_sb.ragged.relative import unwrap_ragged
from robust_sb.ragged.tensor import holds_ragged
from robust_sb.swap.conversion import Robust, apply_options
from robust_sb.swap.registry import drop_in

# Room for a word of eight letters, its boundary token and the end of the sentence.
MIN_STEP_LIMIT = 10


class _Search(Robust, stock.S2SBaseSearcher):
    """Frames and step limits, which greedy and beam search share."""

    _unwraps_ragged = True

    min_step_limit = MIN_STEP_LIMIT

    def __init__(self, *args: Any, min_step_limit: int = MIN_STEP_LIMIT, **kwargs: Any) -> None:
        if not isinstance(min_step_limit, int) or min_step_limit < 1:
            raise ValueError(
                f"min_step_limit must be a whole number from 1 up, not {min_step_limit!r}."
            )
        self._build_borrowing(*args, **kwargs)
        self.min_step_limit = min_step_limit
        apply_options(dict(self._parts()), {"length_aware": True} if self.length_aware else {})

    def _parts(self) -> Iterator[tuple[str, Any]]:
        builder = getattr(self, "scorer", None)
        if builder is not None:
            for name, scorer in (builder.full_scorers | builder.partial_scorers).items():
                yield f"scorer.{name}", scorer

    def forward(self, enc_states: Tensor, wav_len: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Search ``[batch, time, features]`` states with relative lengths; returns as stock."""
        self._is_exact = self.length_aware or (self._is_unset and holds_ragged(enc_states))
        enc_states, wav_len = unwrap_ragged(enc_states, wav_len)
        batch_size, time = enc_states.shape[:2]
        frames = Frames.of(enc_states, wav_len)
        self._num_frames = num_frames = frames.on(enc_states.device)
        self._counts = frames.tolist()
        if not all(self._counts):
            self._warn_once(
                "no frames to search", "got a row with no frames, whose hypothesis is empty."
            )

        # Decoders need the longest row to fill the batch, and a frame to attend to in every row.
        longest = max(*self._counts, 1)
        if time == 0:
            enc_states = enc_states.new_zeros(batch_size, 1, *enc_states.shape[2:])
        enc_states = frames.fill(enc_states[:, :longest])
        lengths = to_lengths(num_frames.clamp(min=1), longest)
        with (
            suppress_length_warnings()
        ):  # Decoders and language models step through tokens, not frames.
            return super().forward(enc_states, lengths, *args, **kwargs)

    def _steps(self, ratio: float) -> Tensor:
        """``ratio`` of the frames that set each row's limits: its own, or the longest row's."""
        counts = self._counts if self._is_exact else [max(self._counts)] * len(self._counts)
        return self._num_frames.new_tensor([int(count * ratio) for count in counts])

    def _warn_if_cut(self, cut: Tensor) -> None:
        if cut.any():
            self._warn_once(
                "step limit",
                "cut a hypothesis at the step limit. If the model is trained, raise "
                "min_step_limit or max_decode_ratio.",
            )


class _GreedySearch(_Search):
    def change_max_decoding_length(
        self, min_decode_steps: int, max_decode_steps: int
    ) -> tuple[int, int]:
        """Set each row's step limit, and return the range of steps that covers them all."""
        steps = self._steps(self.max_decode_ratio)
        if min_decode_steps:  # Where stock passes a minimum, it starts to count from there.
            steps = steps - self._steps(self.min_decode_ratio)
        self._limits = steps.clamp(min=self.min_step_limit) * (self._num_frames > 0)
        self._ended = torch.zeros_like(steps, dtype=torch.bool)
        self._step = 0
        return 0, max(int(self._limits.max()), 1)

    def forward_step(self, inp_tokens: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """One step of the decoder, in which a row that cannot go on is certain to end."""
        logits, *rest = super().forward_step(inp_tokens, *args, **kwargs)
        self._ended |= self._step >= self._limits
        if self._step > 0:
            self._ended |= inp_tokens == self.eos_index
        self._step += 1
        dead = is_dead_end(logits)
        warn_of_dead_ends(self._warn_once, dead & ~self._ended)
        return force_token(logits, dead | self._ended, self.eos_index), *rest

    def _get_top_prediction(self, hyps: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
        top_hyps, _, *rest = super()._get_top_prediction(hyps, *args)
        # Early releases of SpeechBrain count one token too few.
        num_tokens = ((hyps == self.eos_index).cumsum(1) == 0).sum(1)
        self._warn_if_cut((num_tokens > 0) & (num_tokens == self._limits))
        return top_hyps, to_lengths(num_tokens, hyps.size(1)).unsqueeze(1), *rest


class _BeamSearch(_Search):
    def change_max_decoding_length(
        self, min_decode_steps: int, max_decode_steps: int
    ) -> tuple[int, int]:
        """Set each row's step limits, and return the range of steps that covers them all."""
        self._limits = self._steps(self.max_decode_ratio).clamp(min=self.min_step_limit)
        self._min_steps = self._by_beam(self._steps(self.min_decode_ratio))
        return min_decode_steps, int(self._limits.max())

    def search_step(
        self, alived_hyps: Any, inp_tokens: Tensor, log_probs: Tensor, finished: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """Stock's step. Then a row at its limit is closed, as stock closes a whole search."""
        result = super().search_step(alived_hyps, inp_tokens, log_probs, finished, *rest)
        alived_hyps, scores, step = result[0], result[-1], rest[-1]
        closing = torch.where(self._by_beam(self._limits == step + 1), self.eos_index, -1)
        self._update_hyps_and_scores_if_eos_token(closing, alived_hyps, finished, scores)
        return result

    def _by_beam(self, rows: Tensor) -> Tensor:
        return rows.repeat_interleave(self.beam_size)

    def _any_beam(self, beams: Tensor) -> Tensor:
        return beams.view(-1, self.beam_size).any(1)

    def _set_eos_minus_inf_step(
        self, log_probs: Tensor, step: int, min_decode_steps: int
    ) -> Tensor:
        if step < min_decode_steps:
            log_probs[step < self._min_steps, self.eos_index] = self.minus_inf
        return log_probs

    def _check_eos_threshold(self, log_probs: Tensor) -> Tensor:
        # Stock asks for more than a multiple of the best score, which a certain end, at 0, fails.
        certain = (log_probs[:, self.eos_index] == 0) & (self.attn_weight > 0)
        return super()._check_eos_threshold(log_probs) | certain

    def _compute_scores_and_next_inp_tokens(
        self, alived_hyps: Any, log_probs: Tensor, step: int
    ) -> Any:
        """Drop the beams at a dead end. A row with no other beam, or no frames, ends here."""
        scores = alived_hyps.sequence_scores
        alive, dead = scores > -torch.inf, is_dead_end(log_probs)
        has_frames = self._num_frames > 0
        met_dead_end = self._any_beam(alive & dead)
        warn_of_dead_ends(self._warn_once, met_dead_end & has_frames & (step < self._limits))

        self._stuck = (met_dead_end & ~self._any_beam(alive & ~dead)) | ~has_frames
        stuck = self._by_beam(self._stuck)
        log_probs = log_probs.masked_fill(dead.unsqueeze(1), -torch.inf)
        log_probs = force_token(log_probs, stuck, self.eos_index)
        # With a finite score every beam of a stuck row takes that token, which closes the row.
        alived_hyps.sequence_scores = torch.where(stuck, scores.clamp(min=self.minus_inf), scores)
        return super()._compute_scores_and_next_inp_tokens(alived_hyps, log_probs, step)

    def _update_sequences_and_log_probs(self, log_probs: Tensor, *args: Any) -> Any:
        log_probs = log_probs.masked_fill(self._stuck.unsqueeze(1), 0)
        return super()._update_sequences_and_log_probs(log_probs, *args)

    def _get_topk_prediction(self, finished: Any) -> tuple[Tensor, ...]:
        best = [max(row, key=lambda entry: entry[-1])[0] for row in finished]
        self._warn_if_cut(torch.stack([tokens[-1] for tokens in best]) != self.eos_index)
        hyps, lengths, *rest = super()._get_topk_prediction(finished)
        # Some releases of SpeechBrain count the end token, even in a row with no frames.
        return hyps, lengths * (self._num_frames > 0).unsqueeze(1), *rest


@drop_in
class S2STransformerBeamSearcher(_BeamSearch, stock.S2STransformerBeamSearcher):
    """SpeechBrain's Transformer beam search, for rows of any length.

    The constructor makes the searcher's ``CTCScorer`` robust too, and leaves the model alone.

    Arguments
    ---------
    min_step_limit : int
        The step limit is ``max_decode_ratio`` of the frames, but never less than this. The default
        holds a word of eight letters, its boundary token and the end token. With 1, the limit is
        stock's wherever that is above 0. On a converted searcher, set the attribute.
    length_aware : bool
        Take each row's step limits from its own frames instead of the longest row's, so that its
        hypotheses and scores are those that it gets alone.

    Example
    -------
    >>> from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
    >>> from speechbrain.nnet.linear import Linear
    >>> model = TransformerASR(6, 8, 8, 2, 1, 1, 16, causal=False).eval()
    >>> searcher = S2STransformerBeamSearcher(
    ...     modules=[model, Linear(6, input_size=8)], bos_index=1, eos_index=2, beam_size=2,
    ...     min_decode_ratio=0.0, max_decode_ratio=0.1, length_aware=True,
    ... )
    >>> hyps, *_ = searcher(torch.randn(2, 9, 8), torch.tensor([0.5, 0.0]))
    >>> hyps[1]
    []
    """

    __init__ = _Search.__init__


@drop_in
class S2SRNNBeamSearcher(_BeamSearch, stock.S2SRNNBeamSearcher):
    """SpeechBrain's RNN beam search, with the options of our ``S2STransformerBeamSearcher``."""

    __init__ = _Search.__init__


# SpeechBrain 1.0.0 spells this class differently.
_StockTransformerGreedy: Any = (
    getattr(stock, "S2STransformerGreedySearcher", None) or stock.S2STransformerGreedySearch
)


@drop_in
class S2STransformerGreedySearcher(_GreedySearch, _StockTransformerGreedy):
    """SpeechBrain's Transformer greedy search, with the options of our beam searchers."""

    __init__ = _Search.__init__


@drop_in
class S2SRNNGreedySearcher(_GreedySearch, stock.S2SRNNGreedySearcher):
    """SpeechBrain's RNN greedy search, with the options of our beam searchers."""

    __init__ = _Search.__init__

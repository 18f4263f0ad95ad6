"""Transducer search that reads only each row's own frames, and always ends.

The loops are SpeechBrain's own. They are given frame numbers in place of frames, so that the joint
step, which looks the frames up, knows where the search stands and can force a blank.

A frame whose scores hold NaN or are all -inf gives no token, and a warning names the row. A row
with no frames gives an empty hypothesis. Rows with no lengths are searched to the end of the batch,
as by stock. Greedy search stays batched, and beam search takes one row after another.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from speechbrain.decoders import transducer as stock
from torch import Tensor

from robust_sb.core.dead_ends import force_token, is_dead_end, warn_of_dead_ends
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import Lengths
from robust_sb.ragged.notices import suppress_length_warnings
from robust_sb.ragged.tensor import holds_ragged
from robust_sb.swap.conversion import Robust
from robust_sb.swap.entry import enter
from robust_sb.swap.layer import TakesFrames
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

MAX_EXPANSIONS = 100
_Step = Callable[[int, Tensor], Tensor]  # From a frame's number and the prediction to the scores.


@drop_in
class TransducerBeamSearcher(TakesFrames, Robust, stock.TransducerBeamSearcher):
    """SpeechBrain's greedy and beam search, which ends each row at its own length.

    The lengths may be passed, or carried on the encoder's output. The model is left as it is.

    Arguments
    ---------
    max_expansions : int
        How many hypotheses beyond ``beam_size`` the beam search may extend at one frame before it
        forces a blank. A row that has met this limit gets a tenth of it for its other frames.

    Example
    -------
    >>> from speechbrain.nnet import RNN, embedding
    >>> from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
    >>> networks = [embedding.Embedding(5, 4), RNN.GRU(4, input_size=4)]
    >>> searcher = TransducerBeamSearcher(
    ...     networks, Transducer_joint(), [torch.nn.Linear(4, 5)], blank_id=0, beam_size=1
    ... )
    >>> searcher(torch.randn(2, 9, 4), [1.0, 0.0])[0][1]
    []
    """

    max_expansions = MAX_EXPANSIONS

    def __init__(self, *args: Any, max_expansions: int = MAX_EXPANSIONS, **kwargs: Any) -> None:
        if not isinstance(max_expansions, int) or max_expansions < 1:
            raise ValueError(
                f"max_expansions must be a whole number from 1 up, not {max_expansions!r}."
            )
        self._build_borrowing(*args, **kwargs)
        self.max_expansions = max_expansions

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        search = vars(self)["searcher"]
        if getattr(search, "__self__", None) is self:  # A bound method outlives a change of class.
            self.searcher = partial(_call_by_name, self, search.__name__)

    def _takes_frames(self) -> bool:
        return True

    def forward(
        self, tn_output: Tensor, lengths: Lengths | None = None, num_frames: Counts | None = None
    ) -> Any:
        """Search ``[batch, time, features]`` with relative ``lengths``; returns as stock."""
        if lengths is None and num_frames is None:
            return self.searcher(tn_output)
        return self.searcher(tn_output, num_frames=Frames.of(tn_output, lengths, num_frames))

    def transducer_greedy_decode(
        self, tn_output: Tensor, *args: Any, num_frames: Counts | None = None, **kwargs: Any
    ) -> Any:
        """As stock. A row that has ended keeps its state, and so can go on in a later chunk."""
        if holds_ragged(tn_output):
            method = self.transducer_greedy_decode
            return enter(self, self._site, (tn_output, *args), kwargs, method)
        frames = self._frames_to_search(tn_output, num_frames)
        padding = frames.padding_mask(tn_output)
        met_dead_end = padding.new_zeros(len(tn_output))

        def step(frame: int, prediction: Tensor) -> Tensor:
            log_probs = self._joint_forward_step(tn_output[:, frame, None, None], prediction)
            dead, ended = is_dead_end(log_probs).flatten(), padding[:, frame]
            met_dead_end.logical_or_(dead & ~ended)
            return force_token(log_probs, (dead | ended).view(-1, 1, 1), self.blank_id)

        longest = tn_output[:, : max(frames.tolist(), default=0)]
        result = self._search(self._stock.transducer_greedy_decode, step, longest, *args, **kwargs)
        warn_of_dead_ends(self._warn_once, met_dead_end)
        return result

    def transducer_beam_search_decode(
        self, tn_output: Tensor, *, num_frames: Counts | None = None
    ) -> Any:
        """As stock, which also takes one row after another."""
        if holds_ragged(tn_output):
            return enter(self, self._site, (tn_output,), {}, self.transducer_beam_search_decode)
        counts = self._frames_to_search(tn_output, num_frames).tolist()
        met_dead_end = torch.zeros(len(counts), dtype=torch.bool, device="cpu")
        rows = [
            self._search_row(tn_output[row : row + 1, :count], met_dead_end[row])
            for row, count in enumerate(counts)
        ]
        warn_of_dead_ends(self._warn_once, met_dead_end)
        best, nbest, scores = ([result[part][0] for result in rows] for part in (0, 2, 3))
        return best, torch.tensor([float(result[1]) for result in rows]).mean(), nbest, scores

    def _search_row(self, row: Tensor, met_dead_end: Tensor) -> Any:
        expansions: Counter[int] = Counter()
        cut: set[int] = set()

        def step(frame: int, prediction: Tensor) -> Tensor:
            log_probs = self._joint_forward_step(row[:, frame, None, None], prediction)
            expansions[frame] += 1
            limit = self.max_expansions // 10 if cut else self.max_expansions
            if is_dead_end(log_probs):
                met_dead_end.fill_(True)
            elif expansions[frame] > self.beam_size + limit:
                cut.add(frame)
            else:
                return log_probs
            forced = torch.full_like(log_probs, -torch.inf)
            forced[..., self.blank_id] = log_probs[..., self.blank_id].nan_to_num(0, 0, 0)
            return forced

        result = self._search(self._stock.transducer_beam_search_decode, step, row)
        if cut:
            self._warn_once(
                "expansions",
                f"forced a blank at frame {min(cut)} of a row, since blank stayed out of the best "
                f"{self.beam_size} tokens for {self.max_expansions} steps. If the model is "
                "trained, check blank_id, or raise max_expansions. This is said once per model.",
            )
        return result

    def _search(self, loop: Any, step: _Step, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Run stock's ``loop`` over the frames of ``x``, with ``step`` for the joint network."""
        numbers = torch.arange(x.size(1), device=x.device).expand(len(x), -1).unsqueeze(2)
        searcher = Proxy(self, _joint_forward_step=lambda at, out: step(int(at[0]), out))
        with suppress_length_warnings():  # The prediction network steps through tokens, not frames.
            return loop(searcher, numbers, *args, **kwargs)

    def _frames_to_search(self, x: Tensor, num_frames: Any) -> Frames:
        if num_frames is None and self.length_aware:
            self._site.warn_no_lengths(self, x)
        return Frames.of(x, None, num_frames)


def _call_by_name(searcher: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(searcher, name)(*args, **kwargs)

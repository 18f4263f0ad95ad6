"""CTC beam searchers that read each row's own frames.

A row ends, with a warning, at a frame whose scores hold NaN or are all -inf.
"""

from typing import Any

import torch
from speechbrain.decoders import ctc as stock
from torch import Tensor

from robust_sb.core.dead_ends import is_dead_end, warn_of_dead_ends
from robust_sb.core.lengths import as_tensor, frame_mask, to_num_frames
from robust_sb.ragged.relative import unwrap_ragged
from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


class _CTCSearch(Robust, stock.CTCBaseSearcher):
    _unwraps_ragged = True

    def decode_beams(
        self, log_probs: Tensor, wav_lens: Tensor | None = None, lm_start_state: Any = None
    ) -> list[list[stock.CTCHypothesis]]:
        """Return the best hypotheses for each row of ``[batch, time, vocabulary]`` scores."""
        log_probs, wav_lens = unwrap_ragged(log_probs, wav_lens)
        batch_size, time, _ = log_probs.shape
        wav_lens = torch.ones(batch_size) if wav_lens is None else as_tensor(wav_lens).cpu()
        num_frames = to_num_frames(wav_lens, time, batch_size)
        if not self.length_aware:
            # Stock truncates. So does this, but not where 13 / 22 * 22 is a hair under 13.
            num_frames = num_frames.minimum((wav_lens.double() * time * (1 + 1e-6)).long())

        log_probs = log_probs.detach().cpu()
        if log_probs.dtype == torch.bfloat16:  # NumPy has no such type.
            log_probs = log_probs.float()
        dead = is_dead_end(log_probs) & frame_mask(num_frames, time)
        warn_of_dead_ends(self._warn_once, dead.any(1))
        num_frames = num_frames.minimum((dead.cumsum(1) == 0).sum(1))

        decode = super().decode_beams  # On whole rows, so that it has no length to truncate.
        rows = zip(log_probs.split(1), num_frames.tolist(), strict=True)
        return [decode(row[:, :count], None, lm_start_state)[0] for row, count in rows]


def ctc_greedy_decode(
    probabilities: Tensor, seq_lens: Tensor, blank_id: int = -1
) -> list[list[int]]:
    """Greedy CTC search. Lengths that ``probabilities`` carries win over the waveform's."""
    return stock.ctc_greedy_decode(*unwrap_ragged(probabilities, seq_lens), blank_id)


@drop_in
class CTCBeamSearcher(_CTCSearch, stock.CTCBeamSearcher):
    """SpeechBrain's ``CTCBeamSearcher``, which never loses a row's last frame to float error.

    With ``length_aware=True``, a length between two frame counts is rounded, as it is by masks and
    ``ctc_loss``, where stock truncates it.

    Example
    -------
    >>> log_probs = torch.eye(3)[[0] * 12 + [1] + [2] * 9].log().unsqueeze(0)
    >>> searcher = CTCBeamSearcher(blank_index=0, vocab_list=["-", "a", " "])
    >>> searcher(log_probs, torch.tensor([13 / 22]))[0][0].text
    'a'
    """


@drop_in
class CTCPrefixBeamSearcher(_CTCSearch, stock.CTCPrefixBeamSearcher):
    """SpeechBrain's ``CTCPrefixBeamSearcher``, with the lengths of our ``CTCBeamSearcher``."""

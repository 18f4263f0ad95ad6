"""Searchers and scorers that give each row of a batch its own hypothesis, at any length."""

from robust_sb.decoders.ctc import CTCBeamSearcher, CTCPrefixBeamSearcher, ctc_greedy_decode
from robust_sb.decoders.scorer import CTCScorer
from robust_sb.decoders.seq2seq import (
    S2SRNNBeamSearcher,
    S2SRNNGreedySearcher,
    S2STransformerBeamSearcher,
    S2STransformerGreedySearcher,
)
from robust_sb.decoders.transducer import TransducerBeamSearcher

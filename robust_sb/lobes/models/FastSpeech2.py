"""FastSpeech2 from one token up. Its output depends on the batch even if ``length_aware``."""

from speechbrain.lobes.models import FastSpeech2 as stock

from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


@drop_in
class FastSpeech2(Robust, stock.FastSpeech2):
    """Stock's, with ``fallback``."""


@drop_in
class FastSpeech2WithAlignment(Robust, stock.FastSpeech2WithAlignment):
    """Stock's, with ``fallback``."""


@drop_in
class SPNPredictor(Robust, stock.SPNPredictor):
    """Stock's, with ``fallback``."""

"""HuBERT."""

from speechbrain.integrations.huggingface.hubert import HuBERT as Stock

from robust_sb.integrations.huggingface.waveform_wrappers import NormalisingWrapper
from robust_sb.swap.registry import drop_in


@drop_in
class HuBERT(NormalisingWrapper, Stock):
    """Stock's, from one sample up. If ``length_aware``, each row gets what it gets alone."""

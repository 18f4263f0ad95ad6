"""A weighted sum of an encoder's layers."""

from speechbrain.integrations.huggingface.weighted_ssl import WeightedSSLModel as Stock

from robust_sb.integrations.huggingface.waveform_wrappers import WaveformWrapper
from robust_sb.swap.registry import drop_in


@drop_in
class WeightedSSLModel(WaveformWrapper, Stock):
    """Stock's, from one sample up. If ``length_aware``, each row gets what it gets alone."""

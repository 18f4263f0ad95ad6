"""A weighted sum of an encoder's layers."""

from speechbrain.integrations.huggingface.weighted_ssl import WeightedSSLModel as Stock

from robust_sb.integrations.huggingface.wrappers import WaveformWrapper
from robust_sb.swap.registry import derive

WeightedSSLModel = derive(WaveformWrapper, Stock, __name__)

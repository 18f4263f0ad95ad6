"""HuBERT."""

from speechbrain.integrations.huggingface.hubert import HuBERT as Stock

from robust_sb.integrations.huggingface.wrappers import NormalisingWrapper
from robust_sb.swap.registry import derive

HuBERT = derive(NormalisingWrapper, Stock, __name__)

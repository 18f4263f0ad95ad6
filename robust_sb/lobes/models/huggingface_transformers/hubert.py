"""HuBERT."""

from speechbrain.lobes.models.huggingface_transformers.hubert import HuBERT as Stock

from robust_sb.integrations.huggingface.wrappers import NormalisingWrapper
from robust_sb.swap.registry import derive

HuBERT = derive(NormalisingWrapper, Stock, __name__)

"""WavLM."""

from speechbrain.integrations.huggingface.wavlm import WavLM as Stock

from robust_sb.integrations.huggingface.wrappers import NormalisingWrapper
from robust_sb.swap.registry import derive

WavLM = derive(NormalisingWrapper, Stock, __name__)

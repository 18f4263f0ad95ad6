"""WavLM."""

from speechbrain.lobes.models.huggingface_transformers.wavlm import WavLM as Stock

from robust_sb.integrations.huggingface.wrappers import NormalisingWrapper
from robust_sb.swap.registry import derive

WavLM = derive(NormalisingWrapper, Stock, __name__)

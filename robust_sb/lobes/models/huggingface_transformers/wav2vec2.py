"""wav2vec 2.0."""

from speechbrain.lobes.models.huggingface_transformers.wav2vec2 import Wav2Vec2 as Stock

from robust_sb.integrations.huggingface.wrappers import NormalisingWrapper
from robust_sb.swap.registry import derive

Wav2Vec2 = derive(NormalisingWrapper, Stock, __name__)

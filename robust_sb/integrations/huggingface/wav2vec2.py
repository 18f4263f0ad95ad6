"""wav2vec 2.0."""

from speechbrain.integrations.huggingface.wav2vec2 import Wav2Vec2 as Stock

from robust_sb.integrations.huggingface.waveform_wrappers import NormalisingWrapper
from robust_sb.swap.registry import drop_in


@drop_in
class Wav2Vec2(NormalisingWrapper, Stock):
    """Stock's, from one sample up. If ``length_aware``, each row gets what it gets alone."""

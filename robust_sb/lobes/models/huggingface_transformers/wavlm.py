"""WavLM."""

from speechbrain.lobes.models.huggingface_transformers.wavlm import WavLM as Stock

from robust_sb.integrations.huggingface.waveform_wrappers import NormalisingWrapper
from robust_sb.swap.registry import drop_in


@drop_in
class WavLM(NormalisingWrapper, Stock):
    """Stock's, from one sample up. If ``length_aware``, each row gets what it gets alone."""

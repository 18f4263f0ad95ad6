"""wav2vec 2.0, WavLM, HuBERT and Whisper. They need ``pip install robust-sb[transformers]``."""

from robust_sb.swap.registry import pretrained_exports

__getattr__ = pretrained_exports(__name__)

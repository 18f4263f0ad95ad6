"""wav2vec 2.0, WavLM, HuBERT and Whisper. They need ``pip install robust-sb[transformers]``."""

from robust_sb.compat.lazy import lazy
from robust_sb.swap.registry import PRETRAINED

__getattr__ = lazy(__name__, {f"integrations.huggingface.{m}": n for n, m in PRETRAINED.items()})

"""Whisper."""

from speechbrain.integrations.huggingface.whisper import Whisper as Stock

from robust_sb.integrations.huggingface.whisper_wrapper import WhisperWrapper
from robust_sb.swap.registry import drop_in


@drop_in
class Whisper(WhisperWrapper, Stock):
    """Stock's. If ``length_aware``, each row gets what it gets alone."""

"""Whisper."""

from speechbrain.integrations.huggingface.whisper import Whisper as Stock

from robust_sb.integrations.huggingface.wrappers import WhisperWrapper
from robust_sb.swap.registry import derive

Whisper = derive(WhisperWrapper, Stock, __name__)

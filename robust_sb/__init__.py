"""Drop-in SpeechBrain modules for short utterances."""

from robust_sb.conversion import convert, plan_conversion
from robust_sb.errors import InputTooShortError

__all__ = ["InputTooShortError", "convert", "plan_conversion"]

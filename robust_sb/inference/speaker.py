"""The speaker verification interface."""

from speechbrain.inference import speaker as stock

from robust_sb.inference.classifiers import EncoderClassifier
from robust_sb.swap.registry import drop_in


@drop_in
class SpeakerRecognition(EncoderClassifier, stock.SpeakerRecognition):
    """SpeechBrain's ``SpeakerRecognition``, with ``fallback`` and ``length_aware``."""

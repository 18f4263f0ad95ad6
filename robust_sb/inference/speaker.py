"""The speaker verification interface."""

from speechbrain.inference import speaker as stock

from robust_sb.conversion import drop_in
from robust_sb.inference.classifiers import EncoderClassifier


@drop_in
class SpeakerRecognition(EncoderClassifier, stock.SpeakerRecognition):
    """Stock's, with ``fallback`` and ``length_aware``."""

"""Quaternion convolutions that run on any number of frames."""

from speechbrain.nnet.quaternion_networks import q_CNN as stock

from robust_sb.swap.convolving import Convolution, Convolution2d
from robust_sb.swap.registry import drop_in


@drop_in
class QConv1d(Convolution, stock.QConv1d):
    """SpeechBrain's ``QConv1d``, with the ``fallback`` and ``length_aware`` of ``Conv1d``."""


@drop_in
class QConv2d(Convolution2d, stock.QConv2d):
    """SpeechBrain's ``QConv2d``, with the ``fallback`` and ``length_aware`` of ``Conv2d``."""

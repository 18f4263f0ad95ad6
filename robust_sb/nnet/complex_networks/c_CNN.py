"""Complex convolutions that run on any number of frames."""

from speechbrain.nnet.complex_networks import c_CNN as stock

from robust_sb.conversion import drop_in
from robust_sb.nnet._convolution import Convolution, Convolution2d


@drop_in
class CConv1d(Convolution, stock.CConv1d):
    """Stock's, with the ``fallback`` and ``length_aware`` of ``Conv1d``."""


@drop_in
class CConv2d(Convolution2d, stock.CConv2d):
    """Stock's, with the ``fallback`` and ``length_aware`` of ``Conv2d``."""

"""Complex convolutions that run on any number of frames."""

from speechbrain.nnet.complex_networks import c_CNN as stock
from torch import Tensor

from robust_sb.core.frames import Counts
from robust_sb.swap.convolving import Convolution, Convolution2d
from robust_sb.swap.registry import drop_in


@drop_in
class CConv1d(Convolution, stock.CConv1d):
    """SpeechBrain's ``CConv1d``, with the ``fallback`` and ``length_aware`` of ``Conv1d``."""


@drop_in
class CConv2d(Convolution2d, stock.CConv2d):
    """SpeechBrain's ``CConv2d``, with the ``fallback`` and ``length_aware`` of ``Conv2d``."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        init_params: bool = False,
        lengths: Tensor | None = None,
        num_frames: Counts | None = None,
    ) -> Tensor:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        if init_params:
            return self._stock_forward(x, init_params)
        return super().forward(x, lengths, num_frames)

"""The class that ``convert`` gives to torchaudio's ``ConvTasNet``, which keeps it batched."""

import torch.nn.functional as F
from torch import Tensor
from torchaudio import models as stock

from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


@drop_in
class ConvTasNet(Robust, stock.ConvTasNet):
    """torchaudio's pads only a length that is no multiple of its stride, and rows differ there."""

    def forward(self, input: Tensor) -> Tensor:
        """As stock, but each row is brought to such a multiple first, without a branch."""
        size = input.size(-1)
        missing = -(size - self.enc_kernel_size % 2) % self.enc_stride
        return self._stock_forward(F.pad(input, (0, missing)))[..., :size]

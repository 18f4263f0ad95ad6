"""SepFormer from one sample up. It takes no lengths, so its output depends on the batch."""

from speechbrain.lobes.models import dual_path as stock
from torch import Tensor

from robust_sb.core.padding import Geometry, conv_geometry
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.convolution import Convolution


@drop_in
class Encoder(Convolution, stock.Encoder):
    """Stock's, but a waveform shorter than the kernel is extended to one window."""

    def _find_time_dim(self) -> int:
        return 1 if self.in_channels == 1 else 2

    def _geometry(self) -> Geometry:
        return conv_geometry("valid", "zeros", self.conv1d.kernel_size[0], self.conv1d.stride[0], 1)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """As stock."""
        return self._stock_forward(self._pad(x, None))


@drop_in
class SepformerWrapper(Robust, stock.SepformerWrapper):
    """Stock's, with ``fallback``. The output is as long as the input."""

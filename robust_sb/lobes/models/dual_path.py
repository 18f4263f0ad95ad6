"""SepFormer from one sample up."""

import torch
from speechbrain.lobes.models import dual_path as stock
from torch import Tensor

from robust_sb.core.padding import Geometry, conv_geometry, pad
from robust_sb.lobes.models.transformer.Transformer import first_positions, table_suffices
from robust_sb.swap.conversion import Robust
from robust_sb.swap.convolving import Convolution
from robust_sb.swap.registry import drop_in


@drop_in
class Encoder(Convolution, stock.Encoder):
    """SpeechBrain's Encoder, but a waveform shorter than the kernel is extended to one window."""

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        # An adapter may take the convolution's place, before this or after.
        conv = next(m for m in self.conv1d.modules() if isinstance(m, torch.nn.Conv1d))
        self._kernel, self._stride = conv.kernel_size[0], conv.stride[0]

    def _find_time_dim(self) -> int:
        return 1 if self.in_channels == 1 else 2

    def _geometry(self) -> Geometry:
        return conv_geometry("valid", "zeros", self._kernel, self._stride, 1)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if torch.jit.is_scripting():
            return self._stock_forward(pad(x, self._time_dim, self._geometry(), self.fallback))
        else:
            return self._stock_forward(self._pad(x, None))


@drop_in
class PyTorchPositionalEncoding(Robust, stock.PyTorchPositionalEncoding):
    """Positions for any length. ``max_len`` sets only the size of the table in a checkpoint."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
            if table_suffices(self, x.size(0), self.pe.size(0)):
                return self._stock_forward(x)
        return self.dropout(x + first_positions(self.pe[:, 0], x.size(0)).unsqueeze(1))


@drop_in
class Dual_Path_Model(Robust, stock.Dual_Path_Model):
    """SpeechBrain's mask network, with no maximum length."""


@drop_in
class SepformerWrapper(Robust, stock.SepformerWrapper):
    """SpeechBrain's ``SepformerWrapper``, with ``fallback``. The output is as long as the input."""

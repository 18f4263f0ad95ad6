"""ContextNet from one frame up."""

from speechbrain.lobes.models import ContextNet as stock
from torch import Tensor

from robust_sb.core.lengths import full_frames, is_capturing
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.nnet.pooling import masked_mean
from robust_sb.swap.conversion import drop_in
from robust_sb.swap.following import followed, output_frames
from robust_sb.swap.proxy import Proxy, bind


@drop_in
class SEmodule(BuiltByRunning, stock.SEmodule):
    """Squeeze and excitation. If ``length_aware``, it averages each row's own frames."""

    def _frames(
        self, x: Tensor, lengths: Tensor | None, num_frames: Tensor | None
    ) -> Tensor | None:
        num_frames = super()._frames(x, lengths, num_frames)
        # Stock's adaptive pooling would rule out one frame in an exported graph.
        return full_frames(x, 1) if num_frames is None and is_capturing() else num_frames

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        conv = followed(self.conv, num_frames)
        proxy = Proxy(self, conv=conv, avg_pool=lambda y: masked_mean(y, num_frames))
        return stock.SEmodule.forward(proxy, x)


@drop_in
class ContextNetBlock(BuiltByRunning, stock.ContextNetBlock):
    """One block of ``ContextNet``."""

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give."""
        return output_frames(self.Convs, num_frames)

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        proxy = Proxy(
            self,
            Convs=followed(self.Convs, num_frames),
            SE=bind(self.SE, self.output_frames(num_frames)),
            reduced_cov=followed(self.reduced_cov, num_frames),
        )
        return stock.ContextNetBlock.forward(proxy, x)


@drop_in
class ContextNet(Chain, stock.ContextNet):
    """Stock's, with ``fallback`` and ``length_aware``. ``forward`` also takes ``lengths``."""

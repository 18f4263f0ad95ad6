"""ContextNet from one frame up."""

from typing import Any

from speechbrain.lobes.models import ContextNet as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.nnet.containers import BuiltByRunning, Chain
from robust_sb.swap.following import output_frames
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in


@drop_in
class SEmodule(BuiltByRunning, stock.SEmodule):
    """Squeeze and excitation. If ``length_aware``, it averages each row's own frames."""

    _bound = ("conv",)

    def _frames(self, x: Tensor, lengths: Any, num_frames: Any) -> Frames | None:
        frames = super()._frames(x, lengths, num_frames)
        # Stock's adaptive pooling would rule out one frame in an exported graph.
        return Frames.of(x) if frames is None and is_capturing() else frames

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return self._stock.forward(self._with_frames(frames, avg_pool=frames.mean), x)


@drop_in
class ContextNetBlock(BuiltByRunning, stock.ContextNetBlock):
    """One block of ``ContextNet``."""

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return output_frames(self.Convs, num_frames)

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return self._run_strided(x, frames, "Convs", "reduced_cov")


@drop_in
class ContextNet(Chain, stock.ContextNet):
    """SpeechBrain's ``ContextNet``, from one frame up and with a ``lengths`` argument."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return in_groups(self, super()._run, x, frames)

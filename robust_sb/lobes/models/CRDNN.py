"""CRDNN from one frame up."""

from speechbrain.lobes.models import CRDNN as stock
from torch import Tensor

from robust_sb.compat.torch_internals import children, count_weights
from robust_sb.core.frames import Frames
from robust_sb.nnet.containers import Chain
from robust_sb.swap.following import attach_frames, detach_frames, follow, follow_all
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in


@drop_in
class CRDNN(Chain, stock.CRDNN):
    """SpeechBrain's ``CRDNN``, from one frame up and with a ``lengths`` argument."""

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return in_groups(self, self._run_group, x, frames)

    def _run_group(self, x: Tensor, frames: Frames) -> Tensor:
        """Run one group. Only the CNN splits it further: an RNN's step is as slow on few rows."""
        links = dict(children(self))
        if next(iter(links), None) != "CNN":
            return super()._run(x, frames)
        cnn = links.pop("CNN")

        def convolve(x: Tensor, own: Frames) -> Tensor:
            return attach_frames(*follow(cnn, self._site.child("CNN"), own, x))

        work = count_weights(cnn) * x.size(2) // 4  # At each frequency that the pooling leaves.
        x, frames = detach_frames(in_groups(cnn, convolve, x, frames, work), cnn, frames)
        return attach_frames(*follow_all(links.items(), self._site, frames, x))

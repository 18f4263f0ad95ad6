"""The x-vector model from one frame up."""

import torch
from speechbrain.lobes.models import Xvector as stock
from speechbrain.nnet.pooling import StatisticsPooling
from torch import Tensor

from robust_sb.compat.torch_internals import children
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor, is_capturing
from robust_sb.swap.following import follow_all, for_caller
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in


@drop_in
class Xvector(Composite, stock.Xvector):
    """SpeechBrain's speaker embedding model, with ``fallback`` and ``length_aware``."""

    def forward(
        self, x: Tensor, lens: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, the convolutions end at each row's end too."""
        frames, lens = self._frames(x, lens, num_frames), as_tensor(lens, x)
        if frames is not None:
            return for_caller(in_groups(self, self._run, x, frames), num_frames)
        if not is_capturing():
            return self._stock_forward(x, lens)
        # Stock finds the pooling by catching errors, which export cannot.
        for layer in self.blocks:
            x = layer(x, lens) if isinstance(layer, StatisticsPooling) else layer(x)
        return x

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return follow_all(children(self.blocks).items(), self._site.child("blocks"), frames, x)[0]

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return torch.ones_like(num_frames)

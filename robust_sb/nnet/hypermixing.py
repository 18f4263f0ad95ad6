"""HyperMixing in memory that follows the length."""

from typing import Any

import torch
from speechbrain.nnet import hypermixing as stock
from torch import Tensor

from robust_sb.fast.attention import Replacing, is_long
from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


@drop_in
class HyperMixing(Robust, stock.HyperMixing):
    """HyperMixing. On long input, the zeros that it gives as attention weights take no memory."""

    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_long(self, query):
            return super().forward(query, *args, **kwargs)
        with Replacing(torch.zeros, lambda size, **rest: torch.zeros((), **rest).expand(size)):
            return super().forward(query, *args, **kwargs)

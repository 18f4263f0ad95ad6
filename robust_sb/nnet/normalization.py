"""Batch normalisation that survives a batch of one value per channel."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from speechbrain.nnet import normalization as stock
from torch import Tensor

from robust_sb.swap.conversion import Robust
from robust_sb.swap.registry import drop_in


def lacks_statistics(norm: Any, x: Tensor) -> bool:
    """Whether torch's ``norm`` would take its statistics from a single value per channel."""
    # A synchronised norm counts the other ranks' values too, and they would wait for this one.
    return (
        isinstance(norm, (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d))
        and (norm.training or norm.running_mean is None)
        and x.numel() == norm.num_features
    )


def normalize_single(norm: Any, x: Tensor) -> Tensor:
    """Normalise one value per channel by the running statistics, which stay as they are."""
    row = x.reshape(1, -1)
    if norm.running_mean is None:  # The value is its own mean.
        return norm(row.expand(2, -1).reshape(2, -1, *[1] * (x.dim() - 2)))[0].reshape(x.shape)
    statistics = norm.running_mean.clone(), norm.running_var.clone()
    return F.batch_norm(row, *statistics, norm.weight, norm.bias, eps=norm.eps).reshape(x.shape)


class _BatchNorm(Robust):
    if TYPE_CHECKING:
        norm: Any

    def forward(self, x: Tensor) -> Tensor:
        """As stock, but one value per channel is normalised by the running statistics."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if lacks_statistics(self.norm, x):
                if not torch.compiler.is_compiling():
                    self._say_once("statistics", "got one value per channel: no batch statistics.")
                return normalize_single(self.norm, x)
        return self._stock_forward(x)


@drop_in
class BatchNorm1d(_BatchNorm, stock.BatchNorm1d):
    """Stock's, but it trains on a batch of one frame too."""


@drop_in
class BatchNorm2d(_BatchNorm, stock.BatchNorm2d):
    """Stock's, but it trains on a batch of one bin too."""

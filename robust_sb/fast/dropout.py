"""Dropout on a CPU, with four decisions from each random number where torch makes one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

LEVELS = 1 << 16


def fast_dropout(layer: Any) -> Any:
    """``layer``, or for a ``Dropout`` a faster function, which draws other masks."""
    if type(layer) is not torch.nn.Dropout:
        return layer
    if not layer.training:
        return lambda x: x
    return partial(_dropout, layer) if 0 < round(layer.p * LEVELS) < LEVELS else layer


def _dropout(layer: Any, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return layer(x)
    dropped, words = round(layer.p * LEVELS), x.new_empty(-(-x.numel() // 4), dtype=torch.int64)
    draws = words.random_(-(1 << 63), None).view(torch.int16)[: x.numel()].view(x.shape)
    kept = torch.ge(draws, dropped - LEVELS // 2, out=x.new_empty(x.shape))
    return x * kept.mul_(LEVELS / (LEVELS - dropped))

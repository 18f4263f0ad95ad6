"""When a tuned kernel may stand in for a module's own ``forward``.

Each kernel runs only for the family of settings on which it has been measured to be faster, and
which tests/fast/differential.py covers. Widen a family only with both.
"""

import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import is_forward_mode, is_watched
from robust_sb.core.lengths import is_plain_cpu

# For a lone convolution on less input, the extra calls outweigh the gain.
MIN_ELEMENTS = 1 << 15
# oneDNN takes a millisecond to prepare each new shape, and each batch has another number of frames.
MIN_PRODUCT, MIN_SIDE = 1 << 26, 128


def can_replace(conv: Any, x: Tensor, min_elements: int = MIN_ELEMENTS) -> bool:
    """Whether a kernel of ours may stand in for a call of torch's ``conv``, and is faster."""
    return (
        _can_use_onednn(x)
        and x.numel() >= min_elements
        and type(conv).forward in (torch.nn.Conv1d.forward, torch.nn.Conv2d.forward)
        and conv.padding_mode == "zeros"
        and not is_watched(conv)
    )


def is_tuned_product(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN is faster than torch at ``F.linear(x, weight)`` and at its gradients."""
    return (
        has_narrow_blas()
        and x.numel() * len(weight) >= MIN_PRODUCT
        and _can_use_onednn(x)
        and type(weight) in (Tensor, torch.nn.Parameter)
        and (weight.dtype, weight.layout, weight.is_cpu) == (x.dtype, torch.strided, True)
        and weight.shape[1:] == x.shape[-1:]
        and min(*weight.shape, x.shape[:-1].numel()) >= MIN_SIDE
    )


@cache
def has_narrow_blas() -> bool:
    """Whether the CPU has AVX-512 and torch's products leave it unused.

    They come from MKL, which uses it on Intel's CPUs only, and can be told not to.
    """
    if not torch.backends.mkl.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    listing = Path("/proc/cpuinfo")
    about = listing.read_text("utf-8") if listing.exists() else platform.processor()
    return "AuthenticAMD" in about or os.environ.get("MKL_ENABLE_INSTRUCTIONS") == "AVX2"


def _can_use_onednn(x: Tensor) -> bool:
    return (
        is_plain_cpu(x)
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not is_forward_mode()
    )


def is_depthwise(conv: Any) -> bool:
    """Whether ``conv`` is a ``Conv1d`` that ``depthwise`` computes."""
    return (
        getattr(conv, "stride", None) == getattr(conv, "dilation", None) == (1,)
        and conv.in_channels == conv.out_channels == conv.groups >= 16
        and 3 <= conv.kernel_size[0] <= 63
        and isinstance(conv.padding, tuple)
        and conv.padding[0] < conv.kernel_size[0]
    )


def is_dense(conv: Any) -> bool:
    """Whether ``conv`` is a ``Conv1d`` that is faster as a matrix product on its windows."""
    return (
        (conv.groups, conv.stride, conv.padding) == (1, (1,), (0,))
        and conv.kernel_size[0] <= 5
        and conv.out_channels >= MIN_SIDE
    )


def is_front_end(conv: Any) -> bool:
    """Whether ``conv`` is a ``Conv2d`` that ``conv2d`` computes.

    Channels-last gains nothing on a few channels. There torch 2.14 also writes out of bounds in the
    backward pass of a strided kernel of size 1.
    """
    return (
        conv.groups == 1
        and conv.dilation == (1, 1)
        and conv.padding == (0, 0)
        and {*conv.kernel_size} <= {3, 5}
        and {*conv.stride} <= {1, 2}
        and (conv.in_channels == 1 or conv.in_channels >= 16)
        and conv.out_channels >= 16
    )

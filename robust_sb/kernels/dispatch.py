"""When a tuned kernel may stand in for a module's own ``forward``.

Each kernel runs only for the family of settings on which it has been measured to be faster, and
which tests/kernels/differential.py covers. Widen a family only with both.
"""

from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import is_forward_mode, is_watched
from robust_sb.core.lengths import is_plain_cpu

# For a lone convolution on less input, the extra calls outweigh the gain.
MIN_ELEMENTS = 1 << 15


def can_replace(conv: Any, x: Tensor, min_elements: int = MIN_ELEMENTS) -> bool:
    """Whether a kernel of ours may stand in for a call of torch's ``conv``, and is faster."""
    return (
        is_plain_cpu(x)
        and x.dtype == torch.float32
        and x.numel() >= min_elements
        and type(conv).forward in (torch.nn.Conv1d.forward, torch.nn.Conv2d.forward)
        and conv.padding_mode == "zeros"
        and not is_watched(conv)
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

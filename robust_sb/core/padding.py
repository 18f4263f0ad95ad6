"""The one padding implementation: how much to pad, with what, and how many frames result.

Everything here is a pure function that TorchScript can compile.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from speechbrain.nnet.CNN import get_padding_elem
from torch import Tensor

from robust_sb.core.lengths import along, full_frames, is_capturing


class Geometry(NamedTuple):
    """How a window slides over one axis. ``mode`` is a mode of ``torch.nn.functional.pad``."""

    left: int
    right: int
    window: int
    stride: int
    mode: str


def conv_geometry(padding: str, mode: str, kernel: int, stride: int, dilation: int) -> Geometry:
    """The geometry of a SpeechBrain convolution with these arguments."""
    window = dilation * (kernel - 1) + 1
    if padding == "same":
        left, right = get_padding_elem(window, stride, kernel, dilation)
        return Geometry(left, right, window, stride, "constant" if mode == "zeros" else mode)
    if padding == "causal":
        return Geometry(window - 1, 0, window, stride, "constant")
    if padding == "valid":
        return Geometry(0, 0, window, stride, "constant")
    raise ValueError(f"padding must be 'same', 'valid' or 'causal', not '{padding}'.")


def frames_for_mode(g: Geometry) -> int:
    """The fewest frames that ``g.mode`` can pad."""
    if g.mode == "reflect":
        return max(g.left, g.right) + 1
    if g.mode == "circular":
        return max(g.left, g.right, 1)
    return 1


def frames_for_stock(g: Geometry) -> int:
    """The fewest frames that need no fallback."""
    return max(frames_for_mode(g), g.window - g.left - g.right)


def frames_after(num_frames: Tensor, g: Geometry) -> Tensor:
    """How many windows fit each row: at least one, unless the row is empty."""
    spare = g.left + g.right - g.window
    if g.stride == 1 and spare == -1:
        return num_frames
    if spare == -1:
        return (num_frames + (g.stride - 1)) // g.stride
    return ((num_frames + spare).clamp(min=0) // g.stride + 1) * (num_frames > 0)


def at_least(size: int, floor: int) -> int:
    """``max`` for the size of an axis, in a form that tracing and export keep dynamic."""
    if torch.jit.is_scripting() or torch.compiler.is_dynamo_compiling():
        return max(size, floor)
    elif torch.jit.is_tracing():  # Sizes are tensors while tracing.
        return torch.as_tensor(size).clamp(min=floor)  # type: ignore[return-value]
    else:
        return torch.sym_max(size, floor)  # type: ignore[return-value]


def extend(x: Tensor, dim: int, size: int, value: float = 0.0) -> Tensor:
    """Extend axis ``dim`` on the right to ``size``, if it is shorter."""
    missing = at_least(x.size(dim), size) - x.size(dim)
    return F.pad(x, [0, 0] * (x.dim() - dim - 1) + [0, missing], value=value)


def padded_size(size: int, g: Geometry) -> int:
    """The length of the axis after ``pad``."""
    size = size + g.left + g.right
    return size if g.left + g.right + 1 >= g.window else at_least(size, g.window)


def source_frames(
    num_frames: Tensor, size: int, g: Geometry, fallback: str
) -> tuple[Tensor, Tensor]:
    """Say where each padded frame comes from, by arithmetic alone.

    Returns
    -------
    index : Tensor
        ``[batch, padded size]``, the frame to copy.
    keep : Tensor
        False where the padded frame is zero instead.
    """
    n = num_frames.unsqueeze(1)
    last = (n - 1).clamp(min=0)
    position = torch.arange(padded_size(size, g), device=n.device) - g.left
    t = torch.minimum(position, last + g.right)
    index = torch.minimum(t.clamp(min=0), last)
    keep = index == t
    if g.mode != "constant":
        fits = n >= frames_for_mode(g)
        if g.mode == "reflect":
            index = torch.where(fits, last - (last - t.abs()).abs(), index)
        elif g.mode == "circular":
            index = torch.where(fits, (t + last + 1) % (last + 1), index)
        keep = keep | (fits if fallback == "zeros" else n > 0)
    reach = n + g.right
    if fallback == "replicate":
        reach = reach.clamp(min=g.window - g.left)
    return index, keep & (position < reach) & (n > 0)


def take_frames(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Pick frames along ``dim`` by a ``[batch, frames]`` index."""
    # torch 2.6 cannot compile ``shape[dim] = ...`` once it has seen two values of ``dim``.
    shape = [index.size(1) if axis == dim else x.size(axis) for axis in range(x.dim())]
    by_rows = dim == 1  # Copying whole frames is faster, but export would bind their layout.
    if not torch.jit.is_scripting():
        by_rows = by_rows and not torch.compiler.is_compiling()
    if not by_rows:
        return x.gather(dim, along(index, x, dim).expand(shape))
    first = torch.arange(x.size(0), device=x.device).unsqueeze(1) * x.size(1)
    return x.flatten(0, 1).index_select(0, (index + first).flatten()).view(shape)


def pad(
    x: Tensor, dim: int, g: Geometry, fallback: str, num_frames: Tensor | None = None
) -> Tensor:
    """Pad axis ``dim`` by ``g.mode`` where that is possible, and by ``fallback`` elsewhere.

    What is still shorter than one window is then extended on the right by ``fallback``. With
    ``num_frames``, each row is padded at its own end and is zero after that.

    Example
    -------
    >>> x = torch.tensor([[1.0, 2, 3], [4, 5, 9]])
    >>> pad(x, 1, Geometry(2, 2, 5, 1, "reflect"), "zeros", torch.tensor([3, 2]))
    tensor([[3., 2., 1., 2., 3., 2., 1.],
            [0., 0., 4., 5., 0., 0., 0.]])
    """
    if not torch.jit.is_scripting():  # noqa: SIM102
        if num_frames is None and frames_for_stock(g) > 1 and is_capturing():
            num_frames = full_frames(x, dim)
    if num_frames is not None:
        index, keep = source_frames(num_frames, x.size(dim), g, fallback)
        return torch.where(along(keep, x, dim), take_frames(x, dim, index), 0.0)

    spare_mode = "constant" if fallback == "zeros" else fallback
    needed = frames_for_mode(g)
    x = _pad_axis(
        x, dim, g.left, g.right, g.mode if needed == 1 or x.size(dim) >= needed else spare_mode
    )
    if g.left + g.right + 1 < g.window:
        x = _pad_axis(x, dim, 0, max(g.window - x.size(dim), 0), spare_mode)
    return x


def _pad_axis(x: Tensor, dim: int, left: int, right: int, mode: str) -> Tensor:
    if left == 0 and right == 0:
        return x
    if mode == "constant":
        return F.pad(x, [0, 0] * (x.dim() - dim - 1) + [left, right])
    if dim == x.dim() - 1:  # torch's other modes want amounts for every axis after the second.
        return F.pad(x, [left, right] + [0, 0] * (x.dim() - 3), mode)
    if mode == "reflect":  # Three copies of blocks are faster than one of each position.
        before, after = x.narrow(dim, 1, left), x.narrow(dim, -1 - right, right)
        return torch.cat([before.flip(dim), x, after.flip(dim)], dim)
    # They cannot pad an inner axis, so pad its positions and copy the frames in their own layout.
    positions = torch.arange(x.size(dim), dtype=torch.float32, device=x.device).unsqueeze(0)
    return x.index_select(dim, F.pad(positions, [left, right], mode)[0].long())

"""Arithmetic on plain tensors of lengths, for stock's boundary and for TorchScript.

``lengths`` are SpeechBrain's relative floats and ``num_frames`` are integer counts. Inside a model,
both are one ``Frames`` object.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.compat.torch_internals import edits_of, is_forward_mode, is_transformed, viewed_whole

Lengths = Tensor | np.ndarray | Sequence[float]  # Relative, as users may pass them.

_ON_HOST = WeakIdKeyDictionary()


def is_capturing() -> bool:
    """Whether the call is being compiled, exported or traced, which would freeze a branch."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_eager() -> bool:
    """Whether no graph is captured and no transform applies, so that ``.data`` may be written."""
    return not (is_capturing() or is_transformed() or is_forward_mode())


def is_plain_cpu(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor in main memory, whose values can be read at no cost."""
    return not is_capturing() and type(x) is Tensor and x.is_cpu and not is_transformed()


def as_tensor(lengths: Any, like: Tensor | None = None) -> Any:
    """A list, an array or a tensor of lengths as a tensor, beside ``like``. None stays None."""
    if lengths is None:
        return None
    if not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths, device="cpu")
        lengths = lengths.float() if lengths.is_floating_point() else lengths
    return lengths if like is None else upload(lengths, like.device)


def on_host(lengths: Any) -> Tensor:
    """``lengths`` in main memory, unless a graph is captured. A device is waited for only once."""
    lengths = as_tensor(lengths)
    if is_capturing() or lengths.is_cpu or lengths.is_meta:
        return lengths
    edits, twin = _ON_HOST.get(key := viewed_whole(lengths), (None, None))
    if edits is None or edits != edits_of(lengths):
        edits, twin = _ON_HOST[key] = edits_of(lengths), lengths.cpu()
    return twin


def upload(x: Tensor, device: torch.device) -> Tensor:
    """``x.to(device)``. A plain copy from the host would wait for all that CUDA has queued.

    CUDA takes its own copy of the host's memory before it returns, and MPS does not.
    """
    return x.to(device, non_blocking=x.is_cpu and device.type != "mps")


def on_device(lengths: Tensor, device: torch.device) -> Tensor:
    """A copy on ``device``, for which ``on_host`` need not wait."""
    moved = upload(lengths, device)
    if not is_capturing() and lengths.is_cpu and not moved.is_cpu:
        _ON_HOST[moved] = edits_of(moved), lengths
    return moved


def check_rows(name: str, values: Tensor, batch_size: int) -> None:
    """Raise ``ValueError`` unless there is one of ``values`` for each row."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
        if is_capturing():
            return
    if values.dim() != 1 or values.size(0) != batch_size:
        raise ValueError(
            f"{name} has shape {list(values.shape)} for a batch of {batch_size} rows. "
            "Pass one value per row."
        )


def check_lengths(lengths: Tensor, batch_size: int) -> None:
    """Raise ``ValueError`` unless ``lengths`` holds one number from 0 to 1 for each row."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if is_capturing():
            return
    check_rows("lengths", lengths, batch_size)
    if lengths.is_meta:
        return
    values: list[float] = lengths.float().tolist()
    for row, value in enumerate(values):
        # Lengths that were rescaled after augmentation can pass 1 by a rounding error.
        if not (value >= 0 and value <= 1 + 1e-6):
            raise ValueError(
                f"lengths[{row}] is {value}, but lengths are relative and lie between 0 and 1. "
                "Divide each row's length by the padded length, or pass counts as num_frames."
            )


def check_share(max_share: float | None) -> None:
    """Raise ``ValueError`` unless ``max_share`` is None or a share."""
    if max_share is not None and not 0 <= max_share <= 1:
        raise ValueError(f"max_share must lie between 0 and 1, or be None, not {max_share!r}.")


def whole_samples(name: str, value: float) -> int:
    """The setting ``name`` as a count of samples, or ``ValueError`` if it cannot be one."""
    if not value >= 1 or value % 1:
        raise ValueError(
            f"{name} must be a whole number from 1 up, not {value!r}. "
            "For a duration, multiply the seconds by the sample rate."
        )
    return int(value)


def to_num_frames(lengths: Tensor, size: int, batch_size: int) -> Tensor:
    """Check relative ``lengths`` and round them to counts out of ``size`` frames."""
    if not torch.jit.is_scripting():
        lengths = as_tensor(lengths)
    check_lengths(lengths, batch_size)
    if lengths.dtype != torch.float64:
        lengths = lengths.float()
    counts = (lengths * size).round().long()
    return torch.minimum(counts, counts.new_zeros(()) + size)


def to_lengths(num_frames: Tensor, size: int) -> Tensor:
    """Relative lengths that round back to ``num_frames`` out of ``size`` frames."""
    return num_frames.float() / (num_frames.new_zeros(()) + size).clamp(min=1)


def frame_mask(num_frames: Tensor, size: int) -> Tensor:
    """A ``[batch, size]`` mask that is True on each row's own frames."""
    return torch.arange(size, device=num_frames.device) < num_frames.unsqueeze(1)


def counts_in_mask(mask: Tensor) -> list[int] | None:
    """Each row's frames, if ``mask`` is ``[batch, time]`` and differs only past each row's end."""
    shape = [size for size in mask.shape[1:] if size != 1] or [1]
    if mask.dim() < 2 or len(shape) > 1 or not mask.numel() or mask.is_complex():
        return None
    rows = on_host(mask).detach().reshape(len(mask), -1)
    own = rows == rows[:, 0].float().mode().values.to(rows.dtype)
    counts = own.sum(1)
    is_prefix = own.equal(torch.arange(own.size(1), device="cpu") < counts.unsqueeze(1))
    is_causal = len(own) == own.size(1) > 2 and counts.tolist() == [*range(1, len(own) + 1)]
    is_two_valued = len(rows[~own].unique()) <= 1
    return counts.tolist() if is_prefix and is_two_valued and not is_causal else None


def along(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    """Reshape ``[batch, time]`` values to broadcast against ``x``, whose time axis is ``dim``."""
    for axis in range(1, x.dim()):
        if axis != dim:
            rows = rows.unsqueeze(axis)
    return rows


def fill_padding(x: Tensor, num_frames: Tensor, dim: int = 1, value: float = 0.0) -> Tensor:
    """Replace what lies past each row's end. It selects, so NaN there cannot spread."""
    return torch.where(along(frame_mask(num_frames.to(x.device), x.size(dim)), x, dim), x, value)


def full_frames(x: Tensor, dim: int) -> Tensor:
    """The counts of a batch in which every row fills the time axis ``dim``."""
    return torch.zeros(x.size(0), dtype=torch.long, device=x.device) + x.size(dim)

"""Conversions between relative lengths, frame counts and masks.

``lengths`` are SpeechBrain's relative floats and ``num_frames`` are integer counts. A public entry
point checks ``lengths`` once; layers hand each other ``num_frames``, which never waits on a device.
"""

import numpy as np
import torch
from torch import Tensor


def is_capturing() -> bool:
    """Whether the call is being compiled, exported or traced, which would freeze a branch."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_plain_cpu(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor in main memory, whose values can be read at no cost."""
    return (
        not is_capturing()
        and type(x) is Tensor
        and x.is_cpu
        and not torch._C._are_functorch_transforms_active()
    )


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
                "Divide each row's length by the padded length."
            )


def to_num_frames(lengths: Tensor, size: int, batch_size: int) -> Tensor:
    """Check relative ``lengths`` and round them to counts out of ``size`` frames."""
    check_lengths(lengths, batch_size)
    if lengths.dtype != torch.float64:
        lengths = lengths.float()
    return (lengths.clamp(max=1.0) * size).round().long()


def to_lengths(num_frames: Tensor, size: int) -> Tensor:
    """Relative lengths that round back to ``num_frames`` out of ``size`` frames."""
    return num_frames.float() / (num_frames.new_zeros(()) + size).clamp(min=1)


def frame_mask(num_frames: Tensor, size: int) -> Tensor:
    """A ``[batch, size]`` mask that is True on each row's own frames."""
    return torch.arange(size, device=num_frames.device) < num_frames.unsqueeze(1)


def along(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    """Reshape ``[batch, time]`` values to broadcast against ``x``, whose time axis is ``dim``."""
    for axis in range(1, x.dim()):
        if axis != dim:
            rows = rows.unsqueeze(axis)
    return rows


def fill_padding(x: Tensor, num_frames: Tensor, dim: int = 1, value: float = 0.0) -> Tensor:
    """Replace what lies past each row's end. It selects, so NaN there cannot spread."""
    return fill_frames(x, frame_mask(num_frames, x.size(dim)), dim, value)


def fill_frames(x: Tensor, keep: Tensor, dim: int, value: float) -> Tensor:
    """Set the frames outside a ``[batch, time]`` mask to ``value``."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        # The CPU selects element by element, several times slower than it copies and fills frames.
        if dim == 1 and is_plain_cpu(keep) and x.dim() > 2 and x.is_contiguous():
            others = torch.from_numpy(np.flatnonzero(~keep.numpy()))
            return x.flatten(0, 1).index_fill(0, others, value).view(x.shape)
    return torch.where(along(keep, x, dim), x, value)


def inside_lengths(num_frames: Tensor, size: int) -> Tensor:
    """Relative lengths that give ``num_frames`` whether a stock layer rounds them or rounds up."""
    return (num_frames - 0.25).clamp(min=0) / size


def full_frames(x: Tensor, dim: int) -> Tensor:
    """The counts of a batch in which every row fills the time axis ``dim``."""
    return torch.zeros(x.size(0), dtype=torch.long, device=x.device) + x.size(dim)


def mask_to_num_frames(mask: Tensor, true_is_padding: bool = False) -> Tensor:
    """Count each row's frames in a ``[batch, time]`` padding mask of either polarity.

    Frame 0 is valid, so whatever equals it is too. That reads an empty row as a full one, which
    ``true_is_padding`` corrects as long as the batch has a row that starts with False.
    """
    num_frames = (mask == mask[:, :1]).sum(1)
    if true_is_padding:
        starts_masked = mask[:, 0] != 0
        num_frames = num_frames.masked_fill(starts_masked & ~starts_masked.all(), 0)
    return num_frames

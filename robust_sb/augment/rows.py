"""How an augmenter finds each row's frames, and hands carried lengths on."""

from typing import Any

from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.swap.cargo import Ride
from robust_sb.swap.carrier import Carrier, mark, plain


def own_frames(x: Tensor, lengths: Any, dim: int) -> Frames:
    """The frames on axis ``dim`` of ``x``: by relative ``lengths``, else carried, else all."""
    if lengths is None and isinstance(x, Carrier) and isinstance(x.cargo, Ride):
        return x.cargo.frames.along(dim)
    return Frames.of(plain(x), lengths, dim=dim)


def carrying_as(y: Tensor, x: Tensor) -> Tensor:
    """``y`` with whatever ``x`` carries, for an augmenter that keeps each row's length."""
    return mark(y, x.cargo) if isinstance(x, Carrier) else y


def check_share(max_share: float | None) -> None:
    """Raise ``ValueError`` unless ``max_share`` is None or a share."""
    if max_share is not None and not 0 <= max_share <= 1:
        raise ValueError(f"max_share must lie between 0 and 1, or be None, not {max_share!r}.")

"""How an augmenter finds each row's frames, and hands carried lengths on."""

from typing import Any

from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.ragged.relative import are_own
from robust_sb.ragged.tensor import layout_of, mark, plain


def own_frames(x: Tensor, lengths: Any, dim: int) -> Frames:
    """The frames on axis ``dim`` of ``x``: by relative ``lengths``, else carried, else all."""
    layout, x = layout_of(x), plain(x)
    if layout and (frames := layout.frames(x)) and (lengths is None or are_own(lengths, layout)):
        return frames.along(dim)
    return Frames.of(x, plain(lengths), dim=dim)


def carrying_as(y: Tensor, x: Tensor) -> Tensor:
    """``y`` with whatever ``x`` carries, for an augmenter that keeps each row's length."""
    return mark(y, layout_of(x))


def check_share(max_share: float | None) -> None:
    """Raise ``ValueError`` unless ``max_share`` is None or a share."""
    if max_share is not None and not 0 <= max_share <= 1:
        raise ValueError(f"max_share must lie between 0 and 1, or be None, not {max_share!r}.")

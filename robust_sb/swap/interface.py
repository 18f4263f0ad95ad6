"""The base of the inference interfaces: it puts the lengths on the audio for stock's code."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from robust_sb.core.lengths import as_tensor
from robust_sb.swap.cargo import carry_both
from robust_sb.swap.carrier import Carrier, plain
from robust_sb.swap.conversion import Robust


class Interface(Robust):
    """A ``Pretrained`` whose batches agree with one file at a time, if it is length-aware."""

    _first_module: ClassVar[str] = ""

    if TYPE_CHECKING:
        mods: Any
        device: Any

    def _carries_lengths(self) -> bool:
        """Whether this is length-aware, or starts with a container that holds a layer which is."""
        first = getattr(self.mods, self._first_module, None)
        return first.follows_lengths() if hasattr(first, "follows_lengths") else self.length_aware  # type: ignore[union-attr]

    def _with_carried_lengths(
        self, method: Callable[..., Any], x: Tensor, lengths: Any, *args: Any
    ) -> Any:
        """``method(x, lengths, *args)``, with the lengths on ``x`` and none left on the result."""
        if isinstance(x, Carrier) or not self._carries_lengths():
            return method(x, as_tensor(lengths), *args)
        lengths = torch.ones(len(x)) if lengths is None else as_tensor(lengths)
        return plain(method(*carry_both(x, lengths), *args))

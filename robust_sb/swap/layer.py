"""Base classes for robust modules that have a time axis."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from robust_sb.core.errors import InputTooShortError
from robust_sb.core.lengths import check_rows, is_capturing, is_plain_cpu, to_lengths, to_num_frames
from robust_sb.swap.conversion import Robust
from robust_sb.swap.following import follow
from robust_sb.swap.proxy import Proxy, bind


class Layer(Robust):
    """Runs stock's ``forward``, or ``_forward_frames`` if it is length-aware and has lengths.

    Methods that ``forward`` reaches outside an ``is_scripting`` test must stay scriptable.
    """

    _stock_forward: ClassVar[Any]

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        self._time_dim = self._find_time_dim()

    def _find_time_dim(self) -> int:
        return 1

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, relative ``lengths`` or ``num_frames`` end each row."""
        num_frames = self._frames(x, lengths, num_frames)
        if num_frames is None:
            return self._stock_forward(x)
        if torch.jit.is_scripting():
            raise RuntimeError("This layer takes no lengths under TorchScript. Use torch.compile.")
        else:
            return self._forward_frames(x, num_frames)

    def forward_with_lengths(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and its relative lengths, which round to exact frame counts."""
        num_frames = to_num_frames(lengths, x.size(1), x.size(0))
        y, num_frames = follow(self, x, num_frames)
        return y, to_lengths(num_frames, y.size(1))

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        raise NotImplementedError

    def _frames(
        self, x: Tensor, lengths: Tensor | None, num_frames: Tensor | None
    ) -> Tensor | None:
        """The counts to work with, or None to take the batch as a whole, as stock does."""
        if (lengths is None and num_frames is None) or not self.length_aware:
            return None
        if num_frames is None and lengths is not None:
            return to_num_frames(lengths, x.size(self._time_dim), x.size(0)).to(x.device)
        assert num_frames is not None
        check_rows("num_frames", num_frames, x.size(0))
        return num_frames.to(x.device)

    def _require_frames(self, x: Tensor) -> None:
        if x.size(self._time_dim) == 0:
            raise InputTooShortError(0, 1, self._path)

    def _report_short(self, x: Tensor, num_frames: Tensor | None, needed: int, remedy: str) -> None:
        """Say once per model that an input has fewer than the ``needed`` frames."""
        if needed == 1 or "fallback" in self._said or is_capturing():
            return
        shortest = x.size(self._time_dim)
        once = "This is said once per model."
        if num_frames is not None and shortest >= needed:
            if not is_plain_cpu(num_frames):  # Looking at the counts would wait on the device.
                self._say_once("fallback", f"{remedy} for any row under {needed} frames. {once}")
                return
            shortest = min(num_frames.tolist(), default=shortest)
        if shortest < needed:
            cause = f"got {shortest} frames where stock SpeechBrain needs {needed}"
            self._say_once("fallback", f"{cause}, and {remedy}. {once}")


class Composite(Layer):
    """Runs stock's ``forward`` with the counts handed to the children named in ``_bound``."""

    _bound: ClassVar[tuple[str, ...]]

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        children = {name: bind(getattr(self, name), num_frames) for name in self._bound}
        return type(self)._stock_forward(Proxy(self, **children), x)

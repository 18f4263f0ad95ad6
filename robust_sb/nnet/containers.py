"""Containers that carry exact frame counts from layer to layer."""

from typing import TYPE_CHECKING, Any

from speechbrain.nnet import containers as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding, to_lengths, to_num_frames
from robust_sb.swap.conversion import Robust, apply_options, drop_in
from robust_sb.swap.following import follow_all, output_frames
from robust_sb.swap.layer import Layer


class BuiltByRunning(Layer):
    """A module whose stock constructor runs a dummy input of ``input_shape`` through it."""

    def _build(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._build(*args, **kwargs)
        except (RuntimeError, ValueError):
            # The stock layers are too short for the dummy. No weight depends on its length.
            if args and isinstance(args[0], tuple | list):
                args = (_longer(args[0]), *args[1:])
            elif kwargs.get("input_shape"):
                kwargs["input_shape"] = _longer(kwargs["input_shape"])
            else:
                raise
            super()._build(*args, **kwargs)


def _longer(shape: Any) -> list[int | None]:
    return [shape[0], None, *shape[2:]]


class Chain(BuiltByRunning):
    """A stock ``Sequential`` that follows lengths when it is length-aware."""

    if TYPE_CHECKING:
        values: Any

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give."""
        for layer in self.values():
            num_frames = output_frames(layer, num_frames)
        return num_frames

    def _forward_frames(self, x: Tensor, num_frames: Tensor) -> Tensor:
        return follow_all(self.values(), x, num_frames)[0]


@drop_in
class LengthsCapableSequential(Chain, stock.LengthsCapableSequential):
    """Stock's container, which also tells the exact lengths of its output.

    Its layers are converted in place. If ``length_aware`` is not given, it is on when it is on in
    one of them. Time is axis 1 throughout.

    Example
    -------
    >>> import torch
    >>> from speechbrain.lobes.features import Fbank
    >>> encoder = LengthsCapableSequential(features=Fbank(), length_aware=True)
    >>> y, lengths = encoder.forward_with_lengths(torch.rand(2, 1600), torch.tensor([1.0, 0.5]))
    >>> (lengths * y.size(1)).round()
    tensor([11.,  6.])
    """

    def __init__(self, *layers: Any, input_shape: Any = None, **kwargs: Any) -> None:
        if any(isinstance(a, Robust) and a.length_aware for a in (*layers, *kwargs.values())):
            kwargs.setdefault("length_aware", True)
        super().__init__(*layers, input_shape=input_shape, **kwargs)

    def append(self, *args: Any, **kwargs: Any) -> None:
        """As stock, and convert the new layer."""
        super().append(*args, **kwargs)
        if "fallback" in vars(self):  # The constructor converts its own layers, once it is done.
            settings = {"fallback": self.fallback, "length_aware": self.length_aware}
            apply_options(self, {}, defaults=settings)

    def follows_lengths(self) -> bool:
        """Whether ``forward`` carries exact counts: it does if any layer asks for them."""
        return any(getattr(part, "length_aware", False) for part in (self, *self.values()))

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Tensor | None = None
    ) -> Tensor:
        """As stock, but length-aware layers get their exact counts."""
        if num_frames is None and lengths is not None and self.follows_lengths():
            num_frames = to_num_frames(lengths, x.size(1), x.size(0))
        if num_frames is None:
            return self._stock_forward(x, lengths)
        return self._forward_frames(fill_padding(x, num_frames), num_frames)

    def forward_with_lengths(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and its relative lengths, which round to exact frame counts.

        Raises ``ValueError`` at a layer that changes the time axis in a way that it cannot follow.
        """
        num_frames = to_num_frames(lengths, x.size(1), x.size(0))
        if self.follows_lengths():
            y, num_frames = self(x, num_frames=num_frames), self.output_frames(num_frames)
        else:
            y, num_frames = follow_all(self.values(), x, num_frames)
        return y, to_lengths(num_frames, y.size(1))

"""Containers that carry exact frame counts from layer to layer."""

from typing import Any

from speechbrain.nnet import containers as stock
from torch import Tensor

from robust_sb.compat.torch_internals import children
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor, is_capturing
from robust_sb.ragged.notices import suppress_length_warnings
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import holds_ragged
from robust_sb.swap import routes
from robust_sb.swap.conversion import apply_options
from robust_sb.swap.defaults import ON, choice_of
from robust_sb.swap.following import attach_frames, follow_all, for_caller, output_frames
from robust_sb.swap.given import given_lengths
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import drop_in


class BuiltByRunning(Composite):
    """A module whose stock constructor runs a dummy input of ``input_shape`` through it."""

    def _build(self, *args: Any, **kwargs: Any) -> None:
        try:
            with suppress_length_warnings():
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

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """How many frames rows of ``num_frames`` give, as far as its layers declare it."""
        for layer in children(self).values():
            num_frames = output_frames(layer, num_frames)
        return num_frames

    def _run(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        return attach_frames(*follow_all(children(self).items(), self._site, frames, x))


@drop_in
class LengthsCapableSequential(Chain, stock.LengthsCapableSequential):
    """SpeechBrain's container, which also tells the exact lengths of its output.

    Its layers are converted in place. If ``length_aware`` is not given, it is on when it is on in
    one of them. Time is axis 1 of the input. With ``length_aware="carry"``, the output also
    carries its lengths, so that our decoders are exact inside stock's interfaces.

    Example
    -------
    >>> import torch
    >>> from speechbrain.lobes.features import Fbank
    >>> encoder = LengthsCapableSequential(features=Fbank(), length_aware=True)
    >>> y, lengths = encoder.forward_with_lengths(torch.rand(2, 1600), torch.tensor([1.0, 0.5]))
    >>> (lengths * y.size(1)).round()
    tensor([11.,  6.])
    """

    _carries = False

    def __init__(self, *layers: Any, input_shape: Any = None, **kwargs: Any) -> None:
        asked = kwargs.get("length_aware")
        if asked == "carry" or (
            asked is None and ON in map(choice_of, (*layers, *kwargs.values()))
        ):
            kwargs["length_aware"] = True
        super().__init__(*layers, input_shape=input_shape, **kwargs)
        self._carries = asked == "carry"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._carries and self.length_aware and args and "num_frames" not in kwargs:
            lengths = given_lengths(self, args, kwargs)
            if not (lengths is None or is_capturing() or holds_ragged(args)):
                args = (carry_both(args[0], lengths, self._site.notices)[0], *args[1:])
        return super().__call__(*args, **kwargs)

    def append(self, *args: Any, **kwargs: Any) -> None:
        """As stock, and convert the new layer."""
        with (
            suppress_length_warnings()
        ):  # Stock runs a dummy batch to learn the new layer's input shape.
            super().append(*args, **kwargs)
        if "fallback" in vars(self):  # The constructor converts its own layers, once it is done.
            apply_options(self, {}, None if self._is_unset else self.length_aware, self.fallback)

    def follows_lengths(self) -> bool:
        """Whether ``forward`` carries exact counts: it does if any layer asks for them."""
        return any(getattr(part, "length_aware", False) for part in (self, *self.values()))

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but length-aware layers get their exact counts."""
        frames = self._frames(x, lengths, num_frames)
        if frames is None:
            return self._stock_forward(x, as_tensor(lengths, x))
        ways = [routes.route(layer) for layer in self.values()]
        if ways[:1] != [routes.OURS]:
            x = frames.fill(x)  # NaN in the padding would reach the gradient of a first Linear.
        if is_capturing() or set(ways) - {routes.OURS, routes.FRAME_WISE}:
            return for_caller(self._run(x, frames), num_frames)
        # Its layers skip padding by themselves, but would hand one another a batch of mostly that.
        return for_caller(in_groups(self, self._run, x, frames), num_frames)

    def _takes_frames(self) -> bool:
        return hasattr(self, "_site") and any(map(routes.uses_lengths, (self, *self.values())))

    def _is_aware(self) -> bool:
        return self.follows_lengths()

    def _follow(self, frames: Frames, x: Tensor, **kwargs: Any) -> tuple[Any, Frames]:
        if self._takes_frames():
            return super()._follow(frames, x, **kwargs)
        return follow_all(children(self).items(), self._site, frames, x)

"""What ``convert`` adds to a ``Brain``: its batches carry their lengths, whatever made them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from speechbrain import Brain

from robust_sb.swap.batches import carrying_lengths, with_silence
from robust_sb.swap.carrier import plain


def mix_in(brain: Brain, mixin: type) -> None:
    """Put ``mixin`` in front of the class of a built Brain, which keeps its name."""
    if not isinstance(brain, mixin):
        brain.__class__ = _mixed((mixin, type(brain)))


@cache
def _mixed(bases: tuple[type, type]) -> Any:
    def reduce(self: Brain, protocol: int) -> Any:  # The name leads to the recipe's own class.
        return _blank, (_lineage(type(self)),), vars(self)

    base = bases[1]
    members = {"__module__": base.__module__, "__reduce_ex__": reduce, "_mixed_from": bases}
    return type(base.__name__, bases, members)


def _lineage(kind: type) -> tuple[type, ...]:
    bases = vars(kind).get("_mixed_from")
    return (bases[0], *_lineage(bases[1])) if bases else (kind,)


def _blank(lineage: tuple[type, ...]) -> Brain:
    brain: Brain = object.__new__(lineage[-1])
    for mixin in reversed(lineage[:-1]):
        mix_in(brain, mixin)
    return brain


class PreparesBatches(Brain):
    """Puts lengths on each batch where it enters the recipe's code, and takes them off the loss.

    Recipes give these methods other arguments than ``Brain`` does, so all are passed on.
    """

    _carries_lengths = False
    _min_samples = 0
    _convert_again: Callable[[], None]

    def on_fit_start(self) -> None:
        """As the recipe's. DDP, compile and script put new modules in place, which need lengths."""
        before = list(self.modules.values())
        super().on_fit_start()
        if self._carries_lengths and before != list(self.modules.values()):
            self._convert_again()

    def fit_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        return plain(self._prepared(super().fit_batch, args, kwargs))

    def evaluate_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        return plain(self._prepared(super().evaluate_batch, args, kwargs))

    def compute_forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        return self._prepared(super().compute_forward, args, kwargs)

    def compute_objectives(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        return plain(super().compute_objectives(*args, **kwargs))

    def _prepared(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._min_samples:
            args, kwargs = with_silence((args, kwargs), self._min_samples)
        if self._carries_lengths:
            args, kwargs = carrying_lengths((args, kwargs))
        return method(*args, **kwargs)

"""What ``convert`` adds to a ``Brain``: its batches carry their lengths, whatever made them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

from speechbrain import Brain
from torch.nn import Module

from robust_sb.compat import stored
from robust_sb.core.utterances import working_on
from robust_sb.ragged.means import PHASE, Phase, within
from robust_sb.ragged.notices import UNOWNED
from robust_sb.ragged.statistics import statistics_frozen
from robust_sb.ragged.tensor import plain
from robust_sb.swap.batches import carrying_lengths, with_silence
from robust_sb.swap.plan import hparams_of


def mix_in(brain: Brain, mixin: type) -> None:
    """Put ``mixin`` in front of the class of a built Brain, which keeps its name."""
    if not isinstance(brain, mixin):
        brain.__class__ = _mixed((mixin, type(brain)))


@cache
def _mixed(bases: tuple[type, type]) -> Any:
    def reduce(self: Brain, protocol: int) -> Any:  # By name, pickle would find the recipe's class.
        return _blank, (_lineage(type(self)),), vars(self)

    base = bases[1]
    members = {"__module__": base.__module__, "__reduce_ex__": reduce, "_robust_sb_bases": bases}
    return type(base.__name__, bases, members)


def _lineage(kind: type) -> tuple[type, ...]:
    bases = vars(kind).get("_robust_sb_bases")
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

    # The prefix keeps these apart from the recipe's own names.
    _robust_sb_carries_lengths = False
    _robust_sb_min_samples = 0
    _robust_sb_notices = UNOWNED
    _robust_sb_convert_again: Callable[[], None]

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore: Any = getattr(super(), "__setstate__", self.__dict__.update)
        restore(stored.upgraded_brain(state))

    def on_fit_start(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's. DDP and compile put new modules in place, which need lengths too."""
        if not self._robust_sb_carries_lengths:
            return super().on_fit_start(*args, **kwargs)
        before, is_scripted = list(self.modules.values()), getattr(self, "jit", False)
        if is_scripted:
            self._robust_sb_notices.say("jit", "TorchScript takes no lengths, so --jit is ignored.")
        with (
            patch.multiple(self, jit=False, jit_module_keys=None) if is_scripted else nullcontext()
        ):
            result = super().on_fit_start(*args, **kwargs)
        if before != list(self.modules.values()):
            self._robust_sb_convert_again()
        return result

    def fit_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        return plain(_call_prepared(self, super().fit_batch, args, kwargs))

    def evaluate_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        with _validating(self):
            return plain(_call_prepared(self, super().evaluate_batch, args, kwargs))

    def compute_forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's. A script's own validation loop calls it outside any step."""
        with nullcontext() if PHASE.get() or self.modules.training else _validating(self):
            return _call_prepared(self, super().compute_forward, args, kwargs)

    def compute_objectives(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's."""
        with within(Phase.OBJECTIVES):
            return plain(super().compute_objectives(*args, **kwargs))


def _validating(brain: PreparesBatches) -> AbstractContextManager[None]:
    """Freeze all statistics. Stock lets a normaliser that is only in ``hparams`` learn on."""
    held = [part for part in hparams_of(brain).values() if isinstance(part, Module)]
    return statistics_frozen([brain.modules, *held] if brain._robust_sb_carries_lengths else [])


def _call_prepared(
    brain: PreparesBatches, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if brain._robust_sb_min_samples:
        args, kwargs = with_silence((args, kwargs), brain._robust_sb_min_samples)
    if brain._robust_sb_carries_lengths:
        args, kwargs = carrying_lengths((args, kwargs), brain._robust_sb_notices)
    with within(Phase.STEP), working_on(args[0] if args else kwargs.get("batch")):
        return method(*args, **kwargs)

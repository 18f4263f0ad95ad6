"""What ``convert`` adds to a ``Brain``: its batches carry their lengths, whatever made them."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from speechbrain import Brain
from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor
from torch.nn import Module

from robust_sb.compat import stored
from robust_sb.core.context import patched, setting, working_on
from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.ragged.means import PHASE, Phase
from robust_sb.ragged.notices import UNOWNED, Notices
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import Ragged, plain
from robust_sb.swap.given import Args, Kwargs
from robust_sb.swap.plan import hparams_of
from robust_sb.swap.statistics import statistics_frozen

# What recipes call their waveforms: sig, mix_sig, signal, noisy_wav, mixture.
_WAVEFORM = re.compile(
    r"(^|_)(sig|signal|wav|wave|waveform|audio)s?\d*($|_)"
    r"|(^|_)speech$|^(mix|mixture|noisy|clean)$",
    re.IGNORECASE,
)


def is_waveform(name: str, value: object) -> bool:
    """Whether a field of a batch or of an example holds audio, going by its name and type."""
    return isinstance(value, Tensor) and value.is_floating_point() and bool(_WAVEFORM.search(name))


def names_waveform_last(name: str) -> bool:
    """Whether the last word of ``name`` says so, as in ``noisy_wav`` and unlike ``wav_energy``."""
    return bool(_WAVEFORM.search(name.rstrip("_0123456789").rpartition("_")[2]))


def change_fields(
    batch: Any, change: Callable[[str, PaddedData], PaddedData], name: str = ""
) -> Any:
    """Apply ``change`` to each padded sequence of floats, in place where the container allows."""
    if isinstance(batch, PaddedData):
        data = plain(batch.data)
        return change(name, batch) if data.is_floating_point() and data.dim() > 1 else batch
    table = vars(batch) if isinstance(batch, PaddedBatch) else batch
    if isinstance(table, dict):
        for key, value in table.items():
            table[key] = change_fields(value, change, str(key))
    elif isinstance(batch, tuple | list):
        items = [change_fields(item, change, name) for item in batch]
        if any(new is not old for new, old in zip(items, batch, strict=True)):
            return getattr(batch, "_make", type(batch))(items)
    return batch


def carrying_lengths(batch: Any, notices: Notices = UNOWNED) -> Any:
    """``batch``, whose padded sequences of floats now carry their lengths."""

    def change(name: str, field: PaddedData) -> PaddedData:
        is_ready = isinstance(field.data, Ragged)
        return field if is_ready else PaddedData(*carry_both(field.data, field.lengths, notices))

    return change_fields(batch, change)


def with_silence(batch: Any, min_samples: int) -> Any:
    """``batch``, with each waveform extended to ``min_samples``. The silence counts as speech."""

    def change(name: str, field: PaddedData) -> PaddedData:
        if not is_waveform(name, field.data):
            return field
        return PaddedData(*extended(field.data, field.lengths, min_samples))

    return change_fields(batch, change)


def extended(wavs: Tensor, lengths: Any, min_samples: int) -> tuple[Tensor, Any]:
    """Padded waveforms and their relative lengths, once each has at least ``min_samples``."""
    frames = Frames.of(plain(wavs), plain(lengths))
    if min(frames.tolist()) >= min_samples:
        return wavs, lengths
    x = extend(frames.fill(plain(wavs)), 1, min_samples)
    return x, frames.map(lambda counts: counts.clamp(min=min_samples)).relative(x)


def waveform_names(batch: Any) -> list[str]:
    """The fields of ``batch`` that ``with_silence`` extends."""
    names = []

    def note(name: str, field: PaddedData) -> PaddedData:
        if is_waveform(name, field.data):
            names.append(name)
        return field

    change_fields(batch, note)
    return names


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
        """Convert again after the recipe's method, since DDP and compile wrap the modules."""
        if not self._robust_sb_carries_lengths:
            return super().on_fit_start(*args, **kwargs)
        before, is_scripted = list(self.modules.values()), getattr(self, "jit", False)
        if is_scripted:
            self._robust_sb_notices.warn(
                "jit", "TorchScript takes no lengths, so --jit is ignored."
            )
        with patched(self, jit=False, jit_module_keys=None) if is_scripted else nullcontext():
            result = super().on_fit_start(*args, **kwargs)
        if before != list(self.modules.values()):
            self._robust_sb_convert_again()
        return result

    def fit_batch(self, *args: Any, **kwargs: Any) -> Any:
        return plain(_call_prepared(self, super().fit_batch, args, kwargs))

    def evaluate_batch(self, *args: Any, **kwargs: Any) -> Any:
        with _validating(self):
            return plain(_call_prepared(self, super().evaluate_batch, args, kwargs))

    def compute_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Prepare the batch here too, since a script's own loop calls this outside any step."""
        with nullcontext() if PHASE.get() or self.modules.training else _validating(self):
            return _call_prepared(self, super().compute_forward, args, kwargs)

    def compute_objectives(self, *args: Any, **kwargs: Any) -> Any:
        with setting(PHASE, Phase.OBJECTIVES):
            return plain(super().compute_objectives(*args, **kwargs))


def _validating(brain: PreparesBatches) -> AbstractContextManager[None]:
    """Freeze all statistics. Stock lets a normaliser that is only in ``hparams`` learn on."""
    held = [part for part in hparams_of(brain).values() if isinstance(part, Module)]
    return statistics_frozen([brain.modules, *held] if brain._robust_sb_carries_lengths else [])


def _call_prepared(
    brain: PreparesBatches, method: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    if brain._robust_sb_min_samples:
        args, kwargs = with_silence((args, kwargs), brain._robust_sb_min_samples)
    if brain._robust_sb_carries_lengths:
        args, kwargs = carrying_lengths((args, kwargs), brain._robust_sb_notices)
    with setting(PHASE, Phase.STEP), working_on(args[0] if args else kwargs.get("batch")):
        return method(*args, **kwargs)

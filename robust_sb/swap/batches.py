"""What is done to a loader's batch before a model sees it: lengths put on, and silence added."""

import re
from collections.abc import Callable
from typing import Any

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.ragged.notices import UNOWNED, Notices
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import Ragged, plain

# What recipes call their waveforms: sig, mix_sig, signal, noisy_wav, mixture.
_WAVEFORM = re.compile(
    r"(^|_)(sig|signal|wav|wave|waveform|audio)s?\d*($|_)"
    r"|(^|_)speech$|^(mix|mixture|noisy|clean)$",
    re.IGNORECASE,
)


def is_waveform(name: str, value: Any) -> bool:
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
        return (
            field
            if isinstance(field.data, Ragged)
            else PaddedData(*carry_both(field.data, field.lengths, notices))
        )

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

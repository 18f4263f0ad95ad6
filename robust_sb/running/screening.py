"""Finding the rows of a ``PaddedBatch`` that hold bad audio, and making the batch without them."""

from collections.abc import Collection, Sequence
from typing import Any

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.corpus.audio import bad_samples
from robust_sb.ragged.selection import counts_of, fields_of, select_rows
from robust_sb.swap.batches import carrying_lengths, is_waveform, names_waveform_last

_MAX_CHANNELS = 16
_MIN_HOP = 16  # Samples in a frame of any feature.


def bad_rows(batch: PaddedBatch, keys: Collection[str] | None = None) -> dict[int, str]:
    """Each bad row's number and fault, from the fields ``keys`` or else the waveforms."""
    faults: dict[int, str] = {}
    for key, field in _audio_fields(batch, keys).items():
        if bad_samples(data := _data(field)):
            counts = counts_of(field).tolist() if isinstance(field, PaddedData) else None
            for row, signal in enumerate(data):
                if fault := bad_samples(signal[: counts[row]] if counts else signal):
                    faults.setdefault(row, f"in {key}, {fault}")
    return faults


def with_finite_audio(batch: PaddedBatch, keys: Collection[str] | None = None) -> PaddedBatch:
    """A copy in which each bad sample has a harmless value."""
    copied = with_rows(batch, range(len(batch)))
    for field in _audio_fields(copied, keys).values():
        _data(field).nan_to_num_(0, 0, 0).clamp_(-1, 1)
    return copied


def with_rows(batch: PaddedBatch, rows: Sequence[int]) -> PaddedBatch:
    """A new batch of these rows, which carries its lengths if ``batch`` does."""
    selected = select_rows(batch, rows)
    return carrying_lengths(selected) if getattr(batch, "length_aware", False) else selected


def _audio_fields(batch: PaddedBatch, keys: Collection[str] | None) -> dict[str, Any]:
    """The fields to screen. One on a GPU is passed over, since reading it would mean a wait."""
    fields = {
        key: field
        for key, field in fields_of(batch).items()
        if isinstance(data := _data(field), Tensor) and data.dim() > 1 and data.is_cpu
    }
    if keys is not None:
        return {key: field for key, field in fields.items() if key in keys}
    steps = {
        key: max(data.shape[1:])
        for key, field in fields.items()
        if is_waveform(key, data := _data(field))
        and data.dim() <= 3
        and (data.dim() == 2 or min(data.shape[1:]) <= _MAX_CHANNELS)
    }
    # Beside `sig`, `sig_random` is a waveform and `sig_pitch`, with far fewer steps, is not.
    enough = max(steps.values(), default=0) / _MIN_HOP
    return {key: fields[key] for key in steps if steps[key] > enough or names_waveform_last(key)}


def _data(field: Any) -> Any:
    return field.data if isinstance(field, PaddedData) else field

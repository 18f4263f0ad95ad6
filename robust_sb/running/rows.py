"""Finding the rows of a ``PaddedBatch`` that hold bad audio, and making the batch without them."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.corpus.audio import bad_samples
from robust_sb.swap.batches import carrying_lengths, is_waveform, names_waveform_last
from robust_sb.swap.carrier import plain

_MAX_CHANNELS = 16
_MIN_HOP = 16  # Samples in a frame of any feature.


def bad_rows(batch: PaddedBatch, keys: Collection[str] | None = None) -> dict[int, str]:
    """Each bad row's number and fault, from the fields ``keys`` or else the waveforms."""
    faults: dict[int, str] = {}
    for key, field in _audio_fields(batch, keys).items():
        if bad_samples(data := _data(field)):
            counts = _counts(field).tolist() if isinstance(field, PaddedData) else None
            for row, signal in enumerate(data):
                if fault := bad_samples(signal[: counts[row]] if counts else signal):
                    faults.setdefault(row, f"in {key}, {fault}")
    return faults


def with_finite_audio(batch: PaddedBatch, keys: Collection[str] | None = None) -> PaddedBatch:
    """A copy in which each bad sample has a harmless value."""
    copied = select_rows(batch, range(len(batch)))
    for field in _audio_fields(copied, keys).values():
        _data(field).nan_to_num_(0, 0, 0).clamp_(-1, 1)
    return copied


def select_rows(batch: PaddedBatch, rows: Sequence[int]) -> PaddedBatch:
    """A new batch of these rows, padded to the longest of them.

    Example
    -------
    >>> import torch
    >>> batch = PaddedBatch([{"id": name, "sig": torch.ones(len(name))} for name in ["on", "off"]])
    >>> first = select_rows(batch, [0])
    >>> first.id, first.sig
    (['on'], PaddedData(data=tensor([[1., 1.]]), lengths=tensor([1.])))
    """
    selected = copy.copy(batch)
    for key, field in _fields(batch).items():
        setattr(selected, key, _select(field, list(rows)))
    selected._PaddedBatch__length = len(rows)
    return carrying_lengths(selected) if getattr(batch, "length_aware", False) else selected


def _fields(batch: PaddedBatch) -> dict[str, Any]:
    return {key: plain(batch[key]) for key in batch._PaddedBatch__keys}


def _audio_fields(batch: PaddedBatch, keys: Collection[str] | None) -> dict[str, Any]:
    """A field that is not in main memory is passed over: reading it would wait for its device."""
    fields = {
        key: field
        for key, field in _fields(batch).items()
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


def _counts(field: PaddedData) -> Tensor:
    return (field.lengths.double() * field.data.size(1)).round().long()


def _select(field: Any, rows: list[int]) -> Any:
    if isinstance(field, Tensor):
        return field[rows]
    if not isinstance(field, PaddedData):
        return [field[row] for row in rows]
    if field.data.dim() < 2:
        return PaddedData(field.data[rows], field.lengths[rows])
    counts = _counts(field)[rows]
    size = int(counts.max())
    return PaddedData(field.data[rows, :size], (counts.double() / max(size, 1)).to(field.lengths))

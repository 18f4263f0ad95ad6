"""Finding the rows of a ``PaddedBatch`` that hold bad audio, and making the batch without them."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.corpus.audio import bad_samples
from robust_sb.swap.batches import carrying_lengths
from robust_sb.swap.carrier import plain


def bad_rows(batch: PaddedBatch, keys: Collection[str] | None = None) -> dict[int, str]:
    """Each bad row's number and fault, from the fields ``keys`` or else all float sequences.

    A field that is not in main memory is passed over, since reading it would wait for its device.
    """
    faults: dict[int, str] = {}
    for key, field in _fields(batch).items():
        data = field.data if isinstance(field, PaddedData) else field
        is_signal = isinstance(data, Tensor) and data.dim() > 1 and data.is_cpu
        if is_signal and (keys is None or key in keys) and bad_samples(data):
            counts = _counts(field).tolist() if isinstance(field, PaddedData) else None
            for row, signal in enumerate(data):
                if fault := bad_samples(signal[: counts[row]] if counts else signal):
                    faults.setdefault(row, f"in {key}, {fault}")
    return faults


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

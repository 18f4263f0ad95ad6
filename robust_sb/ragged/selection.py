"""Some of the rows of SpeechBrain's batches, as a batch of their own."""

import copy
from collections.abc import Sequence
from typing import Any

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor

from robust_sb.ragged.tensor import plain


def select_rows(batch: PaddedBatch, rows: Sequence[int]) -> PaddedBatch:
    """A new batch of these rows, padded to the longest of them. It carries no lengths.

    Example
    -------
    >>> import torch
    >>> batch = PaddedBatch([{"id": name, "sig": torch.ones(len(name))} for name in ["on", "off"]])
    >>> first = select_rows(batch, [0])
    >>> first.id, first.sig
    (['on'], PaddedData(data=tensor([[1., 1.]]), lengths=tensor([1.])))
    """
    selected = copy.copy(batch)
    for key, field in fields_of(batch).items():
        setattr(selected, key, select(field, list(rows)))
    selected._PaddedBatch__length = len(rows)
    return selected


def fields_of(batch: PaddedBatch) -> dict[str, Any]:
    """A batch's fields by name, as plain tensors."""
    return {key: plain(batch[key]) for key in batch._PaddedBatch__keys}


def counts_of(field: PaddedData) -> Tensor:
    """Each row's number of steps."""
    return (field.lengths.double() * field.data.size(1)).round().long()


def select(field: Any, rows: list[int]) -> Any:
    """These rows of one plain field."""
    if isinstance(field, Tensor):
        return field[rows]
    if not isinstance(field, PaddedData):
        return [field[row] for row in rows]
    if field.data.dim() < 2:
        return PaddedData(field.data[rows], field.lengths[rows])
    counts = counts_of(field)[rows]
    size = int(counts.max())
    return PaddedData(field.data[rows, :size], (counts.double() / max(size, 1)).to(field.lengths))

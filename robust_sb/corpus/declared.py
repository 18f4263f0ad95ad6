"""The lengths that a dataset's manifest declares, read without loading any audio."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset


def manifest_entries(dataset: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Each item's ID and manifest entry, by index, without running the dataset's pipeline."""
    if isinstance(dataset, Subset):
        ids, records = manifest_entries(dataset.dataset)
        return [ids[i] for i in dataset.indices], [records[i] for i in dataset.indices]
    if not hasattr(dataset, "data_ids"):
        raise TypeError(
            "Lengths are read from a manifest, so the dataset must be a DynamicItemDataset or a "
            f"view of one, not {type(dataset).__name__}. For other datasets, use "
            "DynamicBatchSampler with lengths_list."
        )
    return list(dataset.data_ids), [dataset.data[name] for name in dataset.data_ids]


def read_lengths(
    ids: Sequence[Any], records: Sequence[Any], length_of: Callable[[Any], Any]
) -> np.ndarray:
    """Each record's length. A bad one raises a ``ValueError`` that names the utterance."""
    lengths = []
    for name, record in zip(ids, records, strict=True):
        try:
            value = length_of(record)
        except KeyError as error:
            raise ValueError(
                f"Utterance {name!r} has no length under {error}; its columns are {list(record)}. "
                "Add it to the manifest, or name the column that holds the length."
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"length_func failed on utterance {name!r}: {error}") from error
        length = as_number(value)
        if not 0 <= length < math.inf:
            raise ValueError(
                f"Utterance {name!r} has the length {value!r}, which is not a number from 0 up. "
                "Correct it in the manifest; `robust-sb check` gives the real durations."
            )
        lengths.append(length)
    return np.array(lengths, dtype=np.float64)


def as_number(value: Any) -> float:
    """``value`` as a float, or NaN if it is no number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def unit_of(records: Sequence[Any], lengths: np.ndarray) -> str:
    """``"s"`` if ``lengths`` are the manifest's durations, else empty."""
    if not records:
        return ""
    longest = int(lengths.argmax())
    return "s" if as_number(records[longest].get("duration")) == lengths[longest] else ""

"""Samplers that leave out short utterances, say which, and resume where they stopped."""

import inspect
from collections.abc import Sized
from operator import itemgetter
from typing import Any

import torch
from speechbrain.dataio import sampler as stock
from speechbrain.dataio.dataset import DynamicItemDataset
from torch.utils.data import Sampler, Subset

from robust_sb.compat.upstream import check_names
from robust_sb.core.filtering import (
    Filtering,
    FilterReport,
    manifest_entries,
    read_lengths,
    unit_of,
)
from robust_sb.swap.proxy import Proxy

__all__ = ["DynamicBatchSampler", "FilterReport", "MinLengthSampler"]


class MinLengthSampler(Filtering, Sampler[int]):
    """Yield the indices of the items that are at least ``min_length`` long.

    Lengths come from the manifest, so no audio is loaded. ``report`` says what was left out. The
    sampler can be given to a ``Checkpointer`` as a recoverable.

    A length that is missing, not a number, NaN or negative raises a ``ValueError`` that names the
    utterance. So does a threshold that drops everything, as when samples are given for seconds.

    Arguments
    ---------
    dataset : DynamicItemDataset
        Or a sorted or filtered view of one. Pass the same object that the loader gets.
    min_length : float
        The shortest length to keep, in the unit of ``length_key``.
    length_key : str
        The manifest column that holds the length, as a number or as text.
    shuffle : bool
        Shuffle by ``seed`` and the epoch. Otherwise the dataset's order is kept.
    seed : int
        The seed for shuffling. Global random state is neither read nor changed.

    Example
    -------
    >>> from speechbrain.dataio.dataset import DynamicItemDataset
    >>> data = {"yes": {"duration": 0.3}, "maybe later": {"duration": 1.2}}
    >>> sampler = MinLengthSampler(DynamicItemDataset(data), min_length=0.6)
    >>> list(sampler), sampler.report.dropped_ids
    ([1], ['yes'])
    """

    def __init__(
        self,
        dataset: DynamicItemDataset | Subset[Any],
        min_length: float,
        length_key: str = "duration",
        shuffle: bool = False,
        seed: int = 42,
    ) -> None:
        ids, records = manifest_entries(dataset)
        lengths = read_lengths(ids, records, itemgetter(length_key))
        self._shuffle, self._seed, self._epoch = bool(shuffle), int(seed), 0
        self._filter(ids, lengths, min_length, unit_of(records, lengths))

    def _settings(self) -> dict[str, Any]:
        return {"shuffle": self._shuffle, "seed": self._seed if self._shuffle else None}

    def _items(self) -> list[int]:
        if not self._shuffle:
            return self._kept.tolist()
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return self._kept[torch.randperm(len(self._kept), generator=generator).numpy()].tolist()

    def __len__(self) -> int:
        return len(self._kept)


class DynamicBatchSampler(Filtering, stock.DynamicBatchSampler):
    """SpeechBrain's ``DynamicBatchSampler``, with the filter and report of ``MinLengthSampler``.

    When nothing is dropped, an epoch's batches are those that stock gives after ``set_epoch``.

    Arguments
    ---------
    min_length : float
        The shortest length to keep, in the unit of ``length_func`` or ``lengths_list``. The other
        arguments are stock's.

    Example
    -------
    >>> from speechbrain.dataio.dataset import DynamicItemDataset
    >>> data = DynamicItemDataset({name: {"duration": len(name) / 4} for name in ["no", "three"]})
    >>> sampler = DynamicBatchSampler(data, max_batch_length=10, num_buckets=2, min_length=0.6)
    >>> list(sampler), sampler.report.dropped_ids
    ([[1]], ['no'])
    """

    def __init__(self, dataset: Sized, *args: Any, min_length: float = 0.0, **kwargs: Any) -> None:
        check_names(stock.DynamicBatchSampler)
        bound = inspect.signature(stock.DynamicBatchSampler).bind(dataset, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        batch_ordering, max_batch_ex = given["batch_ordering"], given["max_batch_ex"]
        if batch_ordering not in ("random", "ascending", "descending"):
            raise ValueError(
                "batch_ordering must be 'random', 'ascending' or 'descending', "
                f"not {batch_ordering!r}."
            )
        if max_batch_ex is not None and not max_batch_ex >= 1:
            raise ValueError(f"max_batch_ex must be at least 1, or None, not {max_batch_ex!r}.")
        if (lengths_list := given["lengths_list"]) is None:
            ids, records = manifest_entries(dataset)
            lengths = read_lengths(ids, records, given["length_func"])
        else:
            if len(lengths_list) != len(dataset):
                raise ValueError(
                    f"lengths_list has {len(lengths_list)} lengths for {len(dataset)} items. "
                    "Give one for each item, in the dataset's order."
                )
            ids, records = getattr(dataset, "data_ids", range(len(dataset))), []
            lengths = read_lengths(ids, lengths_list, lambda length: length)
        self._filter(ids, lengths, min_length, unit_of(records, lengths))
        super().__init__(**given | {"lengths_list": lengths.tolist(), "seed": int(given["seed"])})

    def _generate_batches(self) -> None:
        lengths = {str(i): length for i, length in enumerate(self._lengths[self._kept].tolist())}
        kept = Proxy(self, _dataset=self._kept, _ex_lengths=lengths)
        stock.DynamicBatchSampler._generate_batches(kept)
        self._batches: list[list[int]] = [self._kept[batch].tolist() for batch in self._batches]
        if not self._batches:
            raise ValueError(
                f"No bucket of these {len(lengths)} utterances fills a batch, so drop_last=True "
                "drops them all. Turn it off, or lower max_batch_length."
            )

    def _batch_sizes(self) -> list[int]:
        return [int(min(size, self._max_batch_ex)) for size in self._bucket_lens]

    def _go_to(self, epoch: int) -> None:
        changed = epoch != self._epoch
        super()._go_to(epoch)
        if changed:
            self._generate_batches()

    def _settings(self) -> dict[str, Any]:
        return {
            "shuffle": bool(self._shuffle_ex),
            "seed": self._seed,
            "batch_ordering": self._batch_ordering,
            "drop_last": bool(self._drop_last),
            "max_batch_length": float(self._max_batch_length),
            "the batch size of each bucket": self._batch_sizes(),
            "bucket_boundaries": self._bucket_boundaries.round(6).tolist(),
        }

    def _items(self) -> list[list[int]]:
        return self._batches

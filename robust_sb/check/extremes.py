"""Find the shortest and the longest of the batches that a data loader will give."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from speechbrain.dataio.batch import PaddedBatch
from torch.utils.data import DataLoader, IterableDataset

from robust_sb.core.diagnosis import tensors_in
from robust_sb.corpus.declared import manifest_entries
from robust_sb.corpus.loaders import second_pass
from robust_sb.corpus.manifest import LENGTH_COLUMNS

MAX_LOADED_BATCHES = 500


class Extreme(NamedTuple):
    """A batch: what it is to be called, its utterances, and a function that loads it."""

    name: str
    ids: tuple[str, ...]
    load: Callable[[], Any]


class _Candidate(NamedTuple):
    size: tuple[float, ...]
    ids: tuple[str, ...]
    load: Callable[[], Any]


def extreme_batches(loader: DataLoader) -> tuple[list[Extreme], str | None]:
    """The extremes by padded length, and a note if the search could not cover every batch.

    Lengths come from the manifest. Without them, the first batches are loaded and measured. This
    iterates the loader's sampler, but starts no workers.
    """
    if isinstance(loader.dataset, Iterator):
        return [], "skipped, since reading this stream would use it up."
    candidates = _from_manifest(loader)
    limit = None if candidates is not None else MAX_LOADED_BATCHES
    shortest = longest = None
    count = 0
    for candidate in islice(candidates or _from_loading(loader), limit):
        count += 1
        if shortest is None or candidate.size < shortest.size:
            shortest = candidate
        if longest is None or candidate.size > longest.size:
            longest = candidate
    if shortest is None or longest is None:
        return [], "the loader gives no batches."
    note = f"found no durations, so only the first {limit} batches were compared."
    found = [Extreme("shortest", shortest.ids, shortest.load)]
    if longest is not shortest:
        found.append(Extreme("longest", longest.ids, longest.load))
    return found, note if count == limit else None


def _from_manifest(loader: DataLoader) -> Iterator[_Candidate] | None:
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return None
    try:
        ids, records = manifest_entries(loader.dataset)
        column = next(name for name in LENGTH_COLUMNS if name in records[0])
        lengths = [float(record[column]) for record in records]
    except (TypeError, ValueError, LookupError, StopIteration):
        return None
    return (
        _Candidate(
            (max(lengths[i] for i in batch), len(batch)),
            tuple(str(ids[i]) for i in batch),
            partial(_load, loader, batch),
        )
        for batch in loader.batch_sampler
    )


def _load(loader: DataLoader, indices: Sequence[int]) -> Any:
    return loader.collate_fn([loader.dataset[i] for i in indices])


def _from_loading(loader: DataLoader) -> Iterator[_Candidate]:
    try:
        for batch in second_pass(loader):
            fields = list(batch) if isinstance(batch, PaddedBatch) else batch
            size = max((math.prod(tensor.shape[1:]) for tensor in tensors_in(fields)), default=0)
            ids = batch.get("id", ()) if isinstance(batch, dict) else getattr(batch, "id", ())
            yield _Candidate((size,), tuple(map(str, ids)), partial(lambda value: value, batch))
    except Exception as error:
        # Ranked below every real batch, so that the caller meets the error when it loads it.
        yield _Candidate((-1,), (), partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error

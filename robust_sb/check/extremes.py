"""Find the batches of a data loader that are the most likely to fail."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from speechbrain.dataio.batch import PaddedBatch, PaddedData
from speechbrain.dataio.dataloader import LoopedLoader
from torch.utils.data import DataLoader, IterableDataset

from robust_sb.core.context import patched
from robust_sb.core.diagnosis import tensors_in
from robust_sb.core.filtering import manifest_entries
from robust_sb.core.ranks import world_size
from robust_sb.core.snapshot import reachable
from robust_sb.corpus.loaders import innermost
from robust_sb.corpus.manifest import LENGTH_COLUMNS

MAX_LOADED_BATCHES = 500


class Extreme(NamedTuple):
    """A batch: its name, its utterances, how to load it, and the split's shortest if it has it."""

    name: str
    ids: tuple[str, ...]
    load: Callable[[], Any]
    shortest: str | None


class _Candidate(NamedTuple):
    lengths: Sequence[float]
    ids: tuple[str, ...]
    load: Callable[[], Any]


# The longest batch holds the longest utterance.
_RANKINGS: dict[str, Callable[[Sequence[float]], tuple[float, ...]]] = {
    "shortest": lambda lengths: (max(lengths), len(lengths)),
    "shortest utterance's": lambda lengths: (min(lengths), max(lengths), len(lengths)),
    "longest": lambda lengths: (-max(lengths), -len(lengths)),
}


def extreme_batches(loader: Any, may_use_up: bool = False) -> tuple[list[Extreme], str | None]:
    """The extremes by length, and a note if the search could not cover every batch.

    Lengths come from the manifest. Without them, the first batches are loaded and measured. A batch
    is loaded as in training, by a worker and through the recipe's wrapper if there is one.
    """
    while isinstance(loader, LoopedLoader):
        loader = loader.loader
    if not may_use_up and _is_used_up_by_reading(loader):
        return [], "skipped, since reading this stream would use it up."
    candidates = _from_manifest(loader)
    limit = None if candidates is not None else MAX_LOADED_BATCHES
    best: dict[str, _Candidate] = {}
    count = 0
    for candidate in islice(candidates or _from_loading(loader), limit):
        count += 1
        for name, rank in _RANKINGS.items():
            if name not in best or rank(candidate.lengths) < rank(best[name].lengths):
                best[name] = candidate
    if not best:
        return [], "the loader gives no batches."
    holder = best["shortest utterance's"]
    shortest = min(zip(holder.lengths, holder.ids, strict=False), default=(0, None))[1]
    found: dict[Any, Extreme] = {}
    for name, candidate in best.items():
        # Several processes must try equally many batches, whatever their data.
        key = name if world_size() > 1 and candidates is not None else id(candidate)
        named = shortest if candidate is holder else None
        found.setdefault(key, Extreme(name, candidate.ids, candidate.load, named))
    note = f"found no durations, so only the first {limit} batches were compared."
    return list(found.values()), note if count == limit else None


def three_utterances(loader: Any) -> dict[int, str]:
    """The IDs of the shortest, a middle and the longest utterance by index, if a loader has any."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return {}
    order = [int(index) for batch in loader.batch_sampler or () for index in batch]
    if manifest := _manifest_lengths(loader.dataset):
        order.sort(key=manifest[1].__getitem__)
    ids = manifest[0] if manifest else getattr(loader.dataset, "data_ids", None)
    chosen = order and (order[0], order[len(order) // 2], order[-1])
    return {index: str(ids[index]) if ids else f"number {index}" for index in chosen}


def _is_used_up_by_reading(loader: Any) -> bool:
    dataset = getattr(innermost(loader), "dataset", None)
    held = reachable(dataset) if isinstance(dataset, IterableDataset) else ()
    return isinstance(loader, Iterator) or any(isinstance(part, Iterator) for _, part in held)


def _from_manifest(loader: Any) -> Iterator[_Candidate] | None:
    inner = innermost(loader)
    if not isinstance(inner, DataLoader) or inner.batch_sampler is None:
        return None
    if (manifest := _manifest_lengths(inner.dataset)) is None:
        return None
    ids, lengths = manifest
    return (
        _Candidate([lengths[i] for i in b], (*(str(ids[i]) for i in b),), partial(_load, loader, b))
        for b in _index_batches(inner)
    )


def _manifest_lengths(dataset: Any) -> tuple[Any, list[float]] | None:
    try:
        ids, records = manifest_entries(dataset)
        column = next(name for name in LENGTH_COLUMNS if name in records[0])
        return ids, [float(record[column]) for record in records]
    except (TypeError, ValueError, LookupError, StopIteration):
        return None


def _index_batches(loader: Any) -> Iterator[list[int]]:
    """An epoch's batches, and one for what ``drop_last`` leaves to a later epoch."""
    seen: set[int] = set()
    batch: list[int] = []
    for batch in map(list, loader.batch_sampler):
        seen.update(batch)
        yield batch
    if loader.drop_last and batch and (dropped := [i for i in loader.sampler if i not in seen]):
        yield (dropped + batch)[: len(batch)]


def _load(loader: Any, indices: list[int]) -> Any:
    inner = innermost(loader)
    settings = {"num_workers": min(inner.num_workers, 1), "persistent_workers": False}
    with patched(inner, batch_sampler=[indices], **settings):
        return next(iter(loader))


def _from_loading(loader: Any) -> Iterator[_Candidate]:
    try:
        is_torchs = isinstance(inner := innermost(loader), DataLoader)
        with patched(inner, persistent_workers=False) if is_torchs else nullcontext():
            batches = iter(loader)
        for batch in batches:
            ids = batch.get("id", ()) if isinstance(batch, dict) else getattr(batch, "id", ())
            names = tuple(map(str, ids)) if isinstance(ids, list | tuple) else ()
            yield _Candidate(_measured(batch), names, partial(lambda value: value, batch))
    except Exception as error:
        # Ranked below every real batch, so that the caller meets the error when it loads it.
        yield _Candidate([-1], (), partial(_raise, error))


def _measured(batch: Any) -> list[float]:
    """The number of values in each row of the batch's largest field."""
    fields = list(batch) if isinstance(batch, PaddedBatch) else batch
    size = max((math.prod(tensor.shape[1:]) for tensor in tensors_in(fields)), default=0)
    for field in fields if isinstance(fields, list) else ():
        if isinstance(field, PaddedData) and math.prod(field.data.shape[1:]) == size:
            return [size * share for share in field.lengths.tolist()]
    return [size]


def _raise(error: Exception) -> None:
    raise error

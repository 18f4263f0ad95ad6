"""Looking inside a data loader, and standing in for one."""

from collections.abc import Callable, Iterator
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader
from torch.utils.data import DataLoader, IterableDataset


class LoaderProxy(LoopedLoader):
    """Gives ``batches()`` in place of a loader's own. ``Brain`` takes this class for a loader."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self.loader = loader
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


def is_loader(data: Any) -> bool:
    """Whether ``Brain`` iterates ``data`` as it is, rather than making a loader for it."""
    return isinstance(data, DataLoader | LoopedLoader)


def innermost(loader: Any) -> Any:
    """The loader that reads the dataset, also from within a wrapper of the recipe's own."""
    while isinstance(loader, LoopedLoader):
        loader = loader.loader
    if not is_loader(loader):
        held = list(filter(is_loader, getattr(loader, "__dict__", {}).values()))
        return innermost(held[0]) if len(held) == 1 else loader
    return loader


def samplers(loader: Any) -> Iterator[Any]:
    """A loader's sampler and those that it wraps, from the outside in."""
    loader = innermost(loader)
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the epoch to each of a loader's samplers that wants it."""
    for sampler in samplers(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def second_pass(loader: Any) -> DataLoader:
    """The same batches from a loader with no workers, which leaves the first one's place alone."""
    loader = innermost(loader)
    options: dict[str, Any] = {"batch_sampler": loader.batch_sampler}
    if isinstance(loader.dataset, IterableDataset):
        options = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        options = {"batch_size": None, "sampler": loader.sampler}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options)

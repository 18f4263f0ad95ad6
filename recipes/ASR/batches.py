"""Forms each split's batches and deals them out to the processes."""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import torch.distributed as dist
from speechbrain.dataio.dataloader import SaveableDataLoader
from speechbrain.dataio.dataset import DynamicItemDataset
from torch.utils.data import BatchSampler, Sampler

from oddities import log_ids
from robust_sb.dataio.batch import PaddedBatch
from robust_sb.dataio.sampler import DynamicBatchSampler, FilterReport, MinLengthSampler


class Shard(Sampler[list[int]]):
    """Every ``world_size``-th batch of ``sampler``, in order, from batch ``rank`` on.

    With ``even``, the first batches are repeated until all ranks have equally many, which training
    needs. Without it no utterance is repeated, and a rank may get none.
    """

    def __init__(self, sampler: Any, rank: int, world_size: int, even: bool) -> None:
        self.sampler = sampler
        self.rank = rank
        self.world_size = world_size
        self.even = even

    def __len__(self) -> int:
        return len(range(0 if self.even else self.rank, len(self.sampler), self.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        return islice(islice(cycle(self.sampler), self.rank, None, self.world_size), len(self))


def make_loader(
    dataset: DynamicItemDataset, hparams: Mapping[str, Any], split: str, min_duration: float
) -> tuple[SaveableDataLoader, FilterReport]:
    """This process's loader, shuffled for training and else sorted, and what it leaves out."""
    training = split == "train"
    if not training:
        dataset = dataset.filtered_sorted(sort_key="duration")
    sampler: DynamicBatchSampler | MinLengthSampler
    if training and hparams["dynamic_batching"]:
        options = {"seed": hparams["seed"], **hparams["dynamic_batch_sampler"]}
        sampler = DynamicBatchSampler(dataset, min_length=min_duration, **options)
        batches: Any = sampler
    else:
        sampler = MinLengthSampler(dataset, min_duration, shuffle=training, seed=hparams["seed"])
        size = hparams["batch_size" if training else "eval_batch_size"]
        batches = BatchSampler(sampler, size, drop_last=False)
    log_ids(f"{split}: left out as shorter than {min_duration:g} s", sampler.report.dropped_ids)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    loader = SaveableDataLoader(
        dataset,
        batch_sampler=Shard(batches, rank, world_size, even=training),
        collate_fn=PaddedBatch,
        num_workers=hparams["num_workers"],
    )
    return loader, sampler.report

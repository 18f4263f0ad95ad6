"""Forms each split's batches."""

from collections.abc import Mapping
from typing import Any

from speechbrain.dataio.dataloader import SaveableDataLoader
from speechbrain.dataio.dataset import DynamicItemDataset
from torch.utils.data import BatchSampler

from oddities import log_ids
from robust_sb.dataio.batch import PaddedBatch
from robust_sb.dataio.sampler import DynamicBatchSampler, FilterReport, MinLengthSampler
from robust_sb.running.sharding import Shard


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
    loader = SaveableDataLoader(
        dataset,
        batch_sampler=Shard(batches, even=training),
        collate_fn=PaddedBatch,
        num_workers=hparams["num_workers"],
    )
    return loader, sampler.report

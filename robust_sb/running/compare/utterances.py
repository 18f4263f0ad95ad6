"""A validation set in memory, and the ways to batch it."""

import copy
import logging
import random
from typing import Any

import torch
from speechbrain.dataio.batch import PaddedBatch
from torch.utils.data import IterableDataset
from tqdm import tqdm

from robust_sb.core.diagnosis import tensors_in
from robust_sb.running.screening import bad_rows
from robust_sb.running.script import RecipeError
from robust_sb.swap.batches import is_waveform, waveform_names

logger = logging.getLogger(__name__)

BATCH_SIZE = 16


class Utterances:
    """The examples that ``loader`` would give, or a ``sample`` of them, less those with bad audio.

    They are loaded once, so that a pipeline which draws a random chunk gives each trial the same.
    """

    def __init__(self, loader: Any, sample: int | None, batch_size: int | None) -> None:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise RecipeError(
                "The validation loader is a stream, or its dataset forms the batches, so they "
                "cannot be formed in other ways. Give fit a map-style dataset of single utterances."
            )
        own_size = loader.batch_size if (loader.batch_size or 1) > 1 else BATCH_SIZE
        self.batch_size: int = batch_size or own_size
        self._collate = loader.collate_fn
        indices = sorted({int(index) for batch in loader.batch_sampler for index in batch})
        if sample is not None and sample < len(indices):
            indices = sorted(random.Random(0).sample(indices, sample))
        loaded = (
            loader.dataset[i]
            for i in tqdm(indices, "Loading", leave=False, unit="utt", disable=None)
        )
        self.examples = list(filter(self._is_sound, loaded))
        if not self.examples:
            raise RecipeError("The validation set has no utterance that can be decoded.")
        self.sizes = [max(map(torch.numel, tensors_in(e)), default=0) for e in self.examples]

    def batchings(self) -> dict[str, list[list[int]]]:
        """Each batching's batches, as indices into ``examples``."""
        indices, size = range(len(self.examples)), self.batch_size
        orders = {
            "sorted": sorted(indices, key=self.sizes.__getitem__),
            "shuffled": random.Random(0).sample(indices, len(indices)),
        }
        batched = {name: [o[i : i + size] for i in indices[::size]] for name, o in orders.items()}
        return {"alone": [[index] for index in indices], **batched}

    def batch(self, indices: list[int]) -> Any:
        """A new batch, which the recipe may change in place."""
        return self._collate(copy.deepcopy([self.examples[index] for index in indices]))

    def has_waveforms(self) -> bool:
        """Whether silence can be added to these."""
        return isinstance(self.examples[0], dict) and bool(waveform_names(self.batch([0])))

    def clip(self, samples: int) -> Any:
        """A batch of one utterance, whose waveforms are cut or repeated to ``samples``."""
        example = copy.deepcopy(self.examples[self.sizes.index(max(self.sizes))])
        for name, wav in example.items():
            if is_waveform(name, wav) and wav.dim():
                example[name] = wav[(len(wav) // 2 + torch.arange(samples)) % len(wav)]
        return self._collate([example])

    def _is_sound(self, example: Any) -> bool:
        batch = self._collate([example])
        faults = bad_rows(batch) if isinstance(batch, PaddedBatch) else {}
        for fault in faults.values():
            logger.warning("Leaving out %r: %s.", example.get("id", "an utterance"), fault)
        return not faults

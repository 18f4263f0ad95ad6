"""Decode the utterances under each policy and batching, with the recipe's own code."""

import copy
import logging
import math
import random
from typing import Any

import torch
from speechbrain import Brain, Stage
from speechbrain.dataio.batch import PaddedBatch
from torch.utils.data import IterableDataset
from tqdm import tqdm

from robust_sb.core.diagnosis import describe, first_true, is_out_of_memory, tensors_in
from robust_sb.corpus.errors import shorten
from robust_sb.running.bad_audio import bad_rows
from robust_sb.running.compare.metrics import (
    Comparison,
    Metric,
    Score,
    Trial,
    choose_metric,
    fingerprint,
    name_of,
)
from robust_sb.running.hooks import BrainHooks, Method
from robust_sb.running.script import RecipeError
from robust_sb.swap.brain import is_waveform, waveform_names
from robust_sb.swap.conversion import revert
from robust_sb.swap.plan import hparams_of
from robust_sb.swap.policy import Policy, sample_rate
from robust_sb.swap.proxy import Proxy

logger = logging.getLogger(__name__)

BATCH_SIZE = 16
SAMPLE = 500  # Utterances, where nobody asked for a comparison.
LONGEST_SILENCE = 10  # Seconds.

POLICIES = {
    "zeros": Policy("zeros", False),
    "replicate": Policy("replicate", False),
    "length_aware": Policy("zeros", True),
}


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
        progress = tqdm(indices, "Loading", leave=False, unit="utt", disable=None)
        sound = {i: example for i in progress if self._is_sound(example := loader.dataset[i])}
        self.indices, self.examples = list(sound), list(sound.values())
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


def run_trials(
    brain: Brain,
    utterances: Utterances,
    keys: dict[str, str],
    silence: float | None,
    only: str | None = None,
) -> Comparison:
    """Try every policy, or ``only`` one.

    ``keys`` hint at the recipe's metric. ``silence`` defaults to what the checkpoints record, or
    else to the stock model's minimum. The recorded policy is always among those tried.
    """
    decoder, batchings = Decoder(brain, utterances), utterances.batchings()
    recorded = brain.recorded_policy
    revert(brain)
    policies: dict[str, Policy | None] = {"stock": None, **POLICIES}
    if only in (None, "silence") and utterances.has_waveforms():
        silence = silence or (recorded and recorded.silence) or None
        silence = silence or decoder.min_samples() / sample_rate(brain)
        policies["silence"] = Policy("zeros", True, silence)
    if recorded and recorded.length_aware is not None and name_of(recorded, policies) is None:
        policies["recorded"] = recorded
    if only is not None:
        policies = {only: policies[only]}
    POLICIES["zeros"].apply(brain)
    decoder.find_metric(keys)
    revert(brain)

    trials = []
    total = len(policies) * len(batchings) * len(utterances.examples)
    with tqdm(total=total, unit="utt", leave=False, dynamic_ncols=True, disable=None) as progress:
        for name, policy in policies.items():
            if policy is not None:
                policy.apply(brain)
            for batching, batches in batchings.items():
                progress.set_description(f"{name}, {batching}")
                trials.append(decoder.decode(Trial(name, batching), batches, progress))
    count, size = len(utterances.examples), utterances.batch_size
    scored = brain.loaded_checkpoint
    return Comparison(decoder.metric, trials, policies, count, size, scored, recorded)


def alone_and_in_own_batches(brain: Brain, loader: Any, keys: dict[str, str]) -> str | None:
    """Say so if a sample of the validation batches scores worse when each utterance is alone."""
    batches = list(loader.batch_sampler)
    batches = batches[:: sum(map(len, batches)) // SAMPLE + 1]
    utterances = Utterances(Proxy(loader, batch_sampler=batches), None, None)
    places = {index: place for place, index in enumerate(utterances.indices)}
    own = [kept for batch in batches if (kept := [places[i] for i in batch if i in places])]
    decoder = Decoder(brain, utterances)
    decoder.find_metric(keys)
    metric, singles = decoder.metric, utterances.batchings()["alone"]
    trials = (decoder.decode(Trial("", ""), each, tqdm(disable=True)) for each in (singles, own))
    alone, batched = (metric.total(list(trial.scores.values())) or 0 for trial in trials)
    if not metric.is_percent or alone <= batched:
        return None
    return (
        f"On {len(places)} validation utterances, its {metric.name} is {alone:.1f}% on single "
        f"files and {batched:.1f}% in the recipe's batches."
    )


class Decoder:
    """Runs ``evaluate_batch`` as validation does, but never ``on_stage_end``, which saves."""

    def __init__(self, brain: Brain, utterances: Utterances) -> None:
        self.brain, self.utterances = brain, utterances
        self.metric = Metric()
        self._shapes: dict[int, torch.Size] = {}
        self._output: Any = None
        vars(brain).update(BrainHooks(compute_forward=self._keep_output).above(brain))

    def min_samples(self) -> int:
        """The shortest waveform that the recipe runs as it is now, or 1 if it runs none."""

        def runs(samples: int) -> bool:
            try:
                self._start()
                return not math.isnan(self._evaluate(self.utterances.clip(samples)))
            except Exception:
                return False

        rate = int(sample_rate(self.brain))
        enough = next(filter(runs, (rate, 3 * rate, LONGEST_SILENCE * rate)), None)
        return 1 if enough is None else first_true(runs, enough)

    def find_metric(self, keys: dict[str, str]) -> None:
        """See which metrics a batch fills. The longest utterance is the least likely to crash."""
        self._start()
        sizes = self.utterances.sizes
        try:
            self._evaluate(self.utterances.batch([sizes.index(max(sizes))]))
        except Exception as error:
            raise RecipeError(
                f"The recipe's validation fails on its longest utterance. {describe(error)}"
            ) from error
        self.metric = choose_metric(self.brain, keys)

    def decode(self, trial: Trial, batches: list[list[int]], progress: tqdm) -> Trial:
        """Fill in ``trial``. A batch that raises costs only its own utterances."""
        self._start()
        for indices in batches:
            try:
                loss = self._evaluate(self.utterances.batch(indices))
            except Exception as error:
                if is_out_of_memory(error):
                    raise RecipeError(f"{describe(error)} Lower --batch-size.") from error
                trial.crashed += len(indices)
                trial.cause = trial.cause or shorten(describe(error))
                self._start()
            else:
                trial.scores |= self._scores(indices, loss)
            progress.update(len(indices))
        return trial

    def _scores(self, indices: list[int], loss: float) -> dict[str, Score]:
        if self.metric.attribute is not None:
            return self.metric.take_scores(self.brain)
        rows = next((y for y in tensors_in(self._output) if y.shape[:1] == (len(indices),)), None)
        scores = {}
        for row, index in enumerate(indices):
            output = None
            if rows is not None:
                if len(indices) == 1:
                    self._shapes[index] = rows.shape[1:]
                output = fingerprint(rows[row], self._shapes.get(index, rows.shape[1:]))
            scores[str(index)] = Score(loss, 1, output)
        return scores

    def _start(self) -> None:
        counter = hparams_of(self.brain).get("epoch_counter")
        torch.manual_seed(0)
        self.brain.on_stage_start(Stage.VALID, getattr(counter, "current", 1))
        self.brain.modules.eval()
        self.brain.step = 0
        if self.metric.attribute is not None:  # A metric in the hparams still has old scores.
            self.metric.take_scores(self.brain)

    @torch.no_grad()
    def _evaluate(self, batch: Any) -> float:
        self.brain.step += 1
        loss = self.brain.evaluate_batch(batch, stage=Stage.VALID)
        return float(next(tensors_in(loss), torch.tensor(math.nan)).float().mean())

    def _keep_output(self, own: Method, _: Brain, *args: Any, **kwargs: Any) -> Any:
        self._output = own(*args, **kwargs)
        return self._output

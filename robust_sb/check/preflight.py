"""Try a recipe's worst batches before epoch 1."""

import logging
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import torch
from speechbrain import Brain, Stage
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.decoders.seq2seq import S2SBaseSearcher
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter
from torch.utils.data import DataLoader, Dataset

from robust_sb.check.extremes import Extreme, extreme_batches
from robust_sb.compat.torch_internals import children
from robust_sb.core import diagnosis
from robust_sb.core.context import patched
from robust_sb.core.diagnosis import InputTooShortError
from robust_sb.core.ranks import gather, without_collectives
from robust_sb.core.snapshot import preserved
from robust_sb.corpus.loaders import is_loader
from robust_sb.swap.plan import hparams_of, plan_conversion
from robust_sb.swap.policy import policy_from_command
from robust_sb.swap.statistics import fill_in_statistics

logger = logging.getLogger(__name__)

SEARCH_STEPS = 4
_SHOWN_IDS = 12
UNLOADABLE = "The batch could not be loaded. `robust-sb check` lists bad files and rows."
_UNKNOWN = (
    "This is not a known length fault. The run would meet it too, unless it comes from the model "
    "being untrained. Correct the recipe."
)

Data: TypeAlias = Dataset[Any] | DataLoader[Any] | LoopedLoader
Split = tuple[Stage, Any, Mapping[str, Any] | None]  # With the data and its loader's options.
_SEARCH_INTERVAL = re.compile(r"(valid|search|eval).*_interval")
_WRAPPING = ("distributed_launch", "data_parallel_backend", "compile", "jit")


@dataclass(frozen=True)
class Failure:
    """One batch that failed. ``module`` is None when no module of the recipe was running."""

    stage: str
    batch: str
    ids: tuple[str, ...]
    module: str | None
    cause: str
    remedy: str
    is_crash: bool = True  # Else the batch ran, to a loss or gradient that is not finite.
    shortest: str | None = None  # The split's shortest utterance, if it is in this batch.

    def __str__(self) -> str:
        ids = ", ".join(map(repr, self.ids[:_SHOWN_IDS])) or "(the batch has no IDs)"
        if len(self.ids) > _SHOWN_IDS:
            ids += f" and {len(self.ids) - _SHOWN_IDS} more"
        lines = [f"{self.stage}, {self.batch} batch", f"utterances: {ids}"]
        lines += [f"the split's shortest: {self.shortest!r}"] if self.shortest else []
        lines += [f"module: {self.module}"] if self.module else []
        lines += [f"cause: {self.cause}", f"remedy: {self.remedy}"]
        return "\n  ".join(map(diagnosis.printable, lines))


class PreflightError(RuntimeError):
    """``preflight`` found batches that the recipe cannot run. They are listed in ``failures``."""

    def __init__(self, failures: list[Failure]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        head = f"preflight: {len(self.failures)} of the batches tried failed. Nothing was trained."
        return "\n\n".join([head, *map(str, self.failures)])


def preflight(
    brain: Brain,
    train_set: Data | None = None,
    valid_set: Data | None = None,
    test_set: Data | Mapping[str, Data] | None = None,
    train_loader_kwargs: Mapping[str, Any] | None = None,
    valid_loader_kwargs: Mapping[str, Any] | None = None,
    test_loader_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Run the shortest and the longest batch of each split, and that with the shortest utterance.

    The recipe's own ``on_fit_start``, ``on_stage_start``, ``fit_batch`` and ``evaluate_batch`` run,
    with the loader's workers. ``on_stage_end`` runs only for training, and only if a later batch
    fails without it. No checkpoint is read or written.

    Afterwards the Brain and what it holds are as they were, which takes one copy of the weights in
    host memory: weights, buffers, optimisers, schedulers, the loss scale, samplers, the attributes
    of your own and SpeechBrain's objects, and the random generators. All else that a step changes
    stays changed: files, global and class variables, a NumPy array, state inside a dataset or
    another library's object, and an iterator. A split that is or holds an iterator is skipped.

    It acts as epoch 1 with untrained weights, so reshuffling can make a shorter batch later, and a
    recipe that needs a trained model fails here. Batches are ranked by the ``duration`` or
    ``length`` column. Without one, the first 500 are loaded and compared.

    Validation searches whatever the recipe's ``valid_search_interval``, but stops after
    ``SEARCH_STEPS`` steps on the longest batches. Under DDP, call it on every rank.

    Arguments
    ---------
    brain : speechbrain.Brain
        The recipe, before ``fit``.
    train_set, valid_set, test_set : Dataset or DataLoader
        As ``fit`` and ``evaluate`` take them. ``test_set`` may also be a dict of several.
    train_loader_kwargs, valid_loader_kwargs, test_loader_kwargs : dict
        As ``fit`` and ``evaluate`` take them, so that the batches are the real ones.

    Raises
    ------
    PreflightError
        Lists every failure with its utterances, its module and the remedy. NaN counts as a failure.
    """
    tests = test_set.values() if isinstance(test_set, Mapping) else [test_set]
    splits: list[Split] = [
        (Stage.TRAIN, train_set, train_loader_kwargs),
        (Stage.VALID, valid_set, valid_loader_kwargs),
        *((Stage.TEST, data, test_loader_kwargs) for data in tests),
    ]
    splits = [split for split in splits if split[1] is not None]
    if not splits:
        raise ValueError("preflight needs at least one of train_set, valid_set and test_set.")
    counter = _epoch_counter(brain)
    if brain.test_only or (counter and counter.current >= counter.limit):
        splits = [split for split in splits if split[0] == Stage.TEST]
    if not splits:
        return

    names = ", ".join(dict.fromkeys(stage.name for stage, _, _ in splits))
    try_worst_batches(brain, splits, getattr(brain, "without_bad_audio", None))
    logger.info("preflight: the shortest and longest batches ran (%s).", names)


def try_worst_batches(
    brain: Brain, splits: list[Split], screen: Callable[..., Any] | None, is_last: bool = False
) -> None:
    """``preflight``, with ``screen`` to take out bad audio.

    With ``is_last`` no run follows, so nothing is put back and streams are read too.
    """
    policy_from_command(brain)  # Now, since the trial hides checkpoints.
    for ends_training in False, True:
        trial = _Trial(brain, screen, is_last)
        with preserved(*() if is_last else (brain, splits)):
            trial.run(splits, ends_training)
        distinct: dict[Any, Failure] = {}
        for failure in chain.from_iterable(gather(trial.failures)):
            distinct.setdefault((failure.stage, failure.ids, failure.cause), failure)
        failures = list(distinct.values())
        may_need_it = (f.stage != "TRAIN" and f.remedy.startswith(_UNKNOWN) for f in failures)
        if not (splits[0][0] == Stage.TRAIN and any(may_need_it)):
            break
    for note in trial.notes:
        logger.warning("preflight: %s", note)
    if failures:
        raise PreflightError(failures) from trial.first_error


class _Trial:
    """One short pass through a Brain's life cycle."""

    def __init__(self, brain: Brain, screen: Callable[..., Any] | None, is_last: bool) -> None:
        self.brain, self.screen, self.is_last = brain, screen, is_last
        self.failures: list[Failure] = []
        self.notes: list[str] = []
        self.first_error: Exception | None = None

    def run(self, splits: list[Split], ends_training: bool) -> None:
        brain = self.brain
        with without_collectives(), brain.no_sync(), without_checkpoints(brain):
            loaders = [(stage, loader_for(brain, stage, *split)) for stage, *split in splits]
            epoch = None
            if splits[0][0] != Stage.TEST:
                brain.on_fit_start()
                epoch = _enter_first_epoch(brain)
            search_in_every_epoch(brain)
            for stage, loader in loaders:
                self._start(stage, epoch)
                self._try_split(stage, loader)
                if stage == Stage.TRAIN and ends_training:
                    # A summary of so few batches may fail where an epoch's would not.
                    with suppress(Exception):
                        brain.on_stage_end(stage, brain.avg_train_loss, epoch)

    def _start(self, stage: Stage, epoch: int | None) -> None:
        brain = self.brain
        if stage == Stage.TEST:
            with suppress(Exception):  # It may load checkpoints, and there are none.
                brain.on_evaluate_start(max_key=None, min_key=None)
        brain.on_stage_start(stage, None if stage == Stage.TEST else epoch)
        brain.modules.train(stage == Stage.TRAIN)
        brain.step = 0
        if stage != Stage.TRAIN:
            fill_in_statistics(_recipe_modules(brain).modules(), brain.device)
        elif hasattr(brain.train_sampler, "set_epoch"):
            brain.train_sampler.set_epoch(epoch)

    def _try_split(self, stage: Stage, loader: Any) -> None:
        brain, root = self.brain, _recipe_modules(self.brain)
        batches, note = extreme_batches(loader, may_use_up=self.is_last)
        if note:
            self.notes.append(f"{stage.name}: {note}")
        for extreme in batches:
            try:
                batch = extreme.load()
                kept = self.screen(batch, stage, fill=True) if self.screen else batch
            except Exception as error:
                self._fail(stage, extreme, error, None, UNLOADABLE)
                continue
            if kept is None:
                note = f"the {extreme.name} batch has no usable audio, and was not tried."
                self.notes.append(f"{stage.name}: {note}")
                continue
            brain.step += 1
            if stage == Stage.TRAIN and extreme is batches[-1]:  # So that the optimiser steps.
                brain.step += -brain.step % brain.grad_accumulation_factor
            try:
                with _brief_searches(root) if extreme.name == "longest" else nullcontext():
                    _step(brain, root, stage, kept)
            except Exception as error:
                module = getattr(error, "module", None) or diagnosis.module_that_raised(error, root)
                remedy = _remedy(error, stage, bool(plan_conversion(brain).changed))
                self._fail(stage, extreme, error, module, remedy)

    def _fail(
        self, stage: Stage, extreme: Extreme, error: Exception, module: str | None, remedy: str
    ) -> None:
        cause, is_crash = diagnosis.describe(error), not isinstance(error, diagnosis.NotFiniteError)
        place = stage.name, extreme.name, extreme.ids, module
        self.failures.append(Failure(*place, cause, remedy, is_crash, extreme.shortest))
        self.first_error = self.first_error or error
        # The traceback's frames hold this batch's activations, which the next one needs freed.
        traceback.clear_frames(error.__traceback__)


def _step(brain: Brain, root: torch.nn.Module, stage: Stage, batch: Any) -> None:
    training, brain.nonfinite_count = stage == Stage.TRAIN, 0
    # Under loss scaling, the first gradients overflow by design.
    watched = root if training and not brain.scaler.is_enabled() else torch.nn.Module()
    with (
        torch.set_grad_enabled(training),
        diagnosis.watch_for_nan(root) as culprits,
        diagnosis.watch_gradients(watched) as spoilt,
    ):
        loss = brain.fit_batch(batch) if training else brain.evaluate_batch(batch, stage=stage)
    if not diagnosis.is_finite(loss):
        raise diagnosis.NotFiniteError("The loss is NaN or infinite.", next(iter(culprits), None))
    for path in spoilt[:1]:
        module = path.rpartition(".")[0]
        raise diagnosis.NotFiniteError(f"The gradient of {path} is not finite.", module)


def _remedy(error: Exception, stage: Stage, has_stock_layers: bool) -> str:
    """Advise ``convert`` only where it has something left to change, unlike under ``run``."""
    if isinstance(error, InputTooShortError):
        return "Remove the empty utterances; `robust-sb check` lists them."
    if diagnosis.is_too_short(error):
        remedy = "The batch is too short for this layer. " + (
            "Replace `speechbrain` with `robust_sb` in the model's class path (`robust-sb check` "
            "prints the lines), or call robust_sb.convert"
            if has_stock_layers
            else "It is in no module that we can extend. Add silence with `robust-sb run --silence "
            "SECONDS`"
        )
        return remedy + ("." if stage == Stage.TEST else "; or filter with MinLengthSampler.")
    if diagnosis.is_out_of_memory(error):
        return "Lower the batch size or max_batch_length, or split the longest utterances."
    if isinstance(error, diagnosis.NotFiniteError):
        return "Look for empty audio or text with `robust-sb check`." + has_stock_layers * (
            " robust_sb.convert and robust_sb.nnet.losses keep short and empty rows finite."
        )
    return _UNKNOWN + has_stock_layers * (
        " If only a short batch fails, first try robust_sb.convert and robust_sb.decoders."
    )


def loader_for(brain: Brain, stage: Stage, data: Any, options: Mapping[str, Any] | None) -> Any:
    """The loader that the run will use. With no wrapping, it has every rank's batches."""
    if is_loader(data):
        return data
    options = dict(options or {}) | ({} if stage == Stage.TRAIN else {"ckpt_prefix": None})
    return brain.make_dataloader(data, stage=stage, **options)


def _epoch_counter(brain: Brain) -> EpochCounter | None:
    counter = getattr(getattr(brain, "hparams", None), "epoch_counter", None)
    return counter if isinstance(counter, EpochCounter) else None


def _enter_first_epoch(brain: Brain) -> int:
    if (counter := _epoch_counter(brain)) is None:
        return 1
    counter.current += 1
    return counter.current


@contextmanager
def _brief_searches(root: torch.nn.Module) -> Iterator[None]:
    """Stop searches early. An untrained decoder never ends, so it would take minutes."""

    def limit(steps_of: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        return 0, min(steps_of(*args)[1], SEARCH_STEPS)

    with ExitStack() as patches:
        for searcher in (m for m in root.modules() if isinstance(m, S2SBaseSearcher)):
            brief = partial(limit, searcher.change_max_decoding_length)
            patches.enter_context(patched(searcher, change_max_decoding_length=brief))
        yield


def _recipe_modules(brain: Brain) -> torch.nn.Module:
    """``brain.modules``, plus those that the recipe reaches through ``hparams``, by their keys."""
    root = torch.nn.Module()
    children(root).update(brain.modules.items())
    for key, value in vars(getattr(brain, "hparams", root)).items():
        if isinstance(value, torch.nn.Module):
            children(root).setdefault(key, value)
    return root


def search_in_every_epoch(brain: Brain) -> None:
    """Set each search interval to 1, since many recipes decode only in every tenth epoch."""
    hparams = hparams_of(brain)
    for key, value in hparams.items():
        if _SEARCH_INTERVAL.fullmatch(key) and isinstance(value, int):
            hparams[key] = 1


@contextmanager
def without_checkpoints(brain: Brain) -> Iterator[None]:
    """Within this, the Brain wraps no module, and its checkpointers have an empty folder."""
    held = [brain.checkpointer, *hparams_of(brain).values()]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as patches:
        for name in _WRAPPING:
            patches.enter_context(patched(brain, **{name: False}))
        for checkpointer in (part for part in held if isinstance(part, Checkpointer)):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            patches.enter_context(patched(checkpointer, checkpoints_dir=folder))
        yield

"""Try a recipe's worst batches before epoch 1."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from speechbrain import Brain, Stage
from speechbrain.decoders.seq2seq import S2SBaseSearcher
from speechbrain.utils import distributed
from speechbrain.utils.epoch_loop import EpochCounter
from torch.utils.data import DataLoader

from robust_sb.check.extremes import extreme_batches
from robust_sb.check.min_length import fill_in_statistics
from robust_sb.check.rehearsal import search_in_every_epoch, started
from robust_sb.check.snapshot import preserved
from robust_sb.compat.torch_internals import children
from robust_sb.core import diagnosis
from robust_sb.core.errors import InputTooShortError
from robust_sb.core.ranks import gather
from robust_sb.corpus.loaders import innermost, is_loader
from robust_sb.nnet import losses

logger = logging.getLogger(__name__)

SEARCH_STEPS = 4
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SHOWN_IDS = 12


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

    def __str__(self) -> str:
        ids = ", ".join(map(repr, self.ids[:_SHOWN_IDS])) or "(the batch has no IDs)"
        if len(self.ids) > _SHOWN_IDS:
            ids += f" and {len(self.ids) - _SHOWN_IDS} more"
        lines = [f"{self.stage}, {self.batch} batch", f"utterances: {ids}"]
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
    train_set: Any = None,
    valid_set: Any = None,
    test_set: Any = None,
    train_loader_kwargs: Mapping[str, Any] | None = None,
    valid_loader_kwargs: Mapping[str, Any] | None = None,
    test_loader_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Run the shortest and the longest batch of each split, and leave no trace.

    Each goes through the recipe's ``on_stage_start``, ``compute_forward`` and
    ``compute_objectives``, at its precision, with a backward pass for training. If that fails for
    no known reason, ``on_fit_start`` and ``fit_batch`` or ``evaluate_batch`` have the last word.
    Weights, buffers, plain attributes, samplers and random generators are put back, which takes one
    copy of the weights in host memory. Files that hooks write, and state inside other libraries'
    objects, are not. No checkpoint is read or written.

    It acts as epoch 1, so reshuffling can make a shorter batch later. Batches are ranked by the
    ``duration`` or ``length`` column. Without one, the first 500 are loaded and compared.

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
    splits = [
        (Stage.TRAIN, train_set, train_loader_kwargs),
        (Stage.VALID, valid_set, valid_loader_kwargs),
        *((Stage.TEST, data, test_loader_kwargs) for data in tests),
    ]
    splits = [split for split in splits if split[1] is not None]
    if not splits:
        raise ValueError("preflight needs at least one of train_set, valid_set and test_set.")
    if brain.test_only:
        splits = [split for split in splits if split[0] == Stage.TEST]

    errors: list[tuple[Failure, Exception]] = []
    notes: list[str] = []
    with preserved(brain, splits, losses.report), _alone(), brain.no_sync():
        root, epoch = _recipe_modules(brain), _enter_first_epoch(brain)
        search_in_every_epoch(brain)
        for stage, data, options in splits:
            if stage == Stage.TRAIN:
                brain.on_stage_start(stage, epoch)
                brain.modules.train()
            else:
                brain.on_stage_start(stage, epoch if stage == Stage.VALID else None)
                brain.modules.eval()
                fill_in_statistics(root.modules(), brain.device)
            loader = _loader(brain, stage, data, options)
            if stage == Stage.TRAIN and hasattr(brain.train_sampler, "set_epoch"):
                brain.train_sampler.set_epoch(epoch)
            errors += _try_split(brain, root, stage, loader, notes)
    for note in notes:
        logger.warning("preflight: %s", note)
    failures = _from_all_ranks([failure for failure, _ in errors])
    if failures:
        raise PreflightError(failures) from (errors[0][1] if errors else None)
    names = ", ".join(dict.fromkeys(stage.name for stage, _, _ in splits))
    logger.info("preflight: the shortest and longest batches ran (%s).", names)


def _try_split(
    brain: Brain, root: torch.nn.Module, stage: Stage, loader: DataLoader, notes: list[str]
) -> Iterator[tuple[Failure, Exception]]:
    batches, note = extreme_batches(loader)
    if note:
        notes.append(f"{stage.name}: {note}")
    for name, ids, load in batches:
        try:
            batch = _screened(brain, load(), stage)
        except Exception as error:
            remedy = "The batch could not be loaded. `robust-sb check` lists bad files and rows."
            yield Failure(stage.name, name, ids, None, diagnosis.describe(error), remedy), error
            continue
        if batch is None:
            notes.append(f"{stage.name}: the {name} batch has no usable audio, and was not tried.")
            continue
        try:
            with _brief_searches(root) if name == "longest" else nullcontext():
                _either_step(brain, root, stage, batch)
        except Exception as error:
            module = getattr(error, "module", None) or diagnosis.module_that_raised(error, root)
            cause = diagnosis.describe(error)
            # The traceback's frames hold this batch's activations, which the next one needs freed.
            traceback.clear_frames(error.__traceback__)
            crash = not isinstance(error, diagnosis.NotFiniteError)
            yield Failure(stage.name, name, ids, module, cause, _remedy(error, stage), crash), error


def _screened(brain: Any, batch: Any, stage: Stage) -> Any:
    """The batch as the Brain will get it, if it is one that leaves out bad audio."""
    screen = getattr(brain, "without_bad_audio", None)
    return screen(batch, stage, fill=True) if screen else batch


def _either_step(brain: Brain, root: torch.nn.Module, stage: Stage, batch: Any) -> None:
    """A recipe may need its optimiser, or give ``compute_forward`` arguments of its own."""
    training = stage == Stage.TRAIN
    try:
        return _step(brain, root, stage, batch)
    except diagnosis.NotFiniteError:
        raise
    except Exception as error:
        if diagnosis.is_too_short(error) or diagnosis.is_out_of_memory(error):
            raise
    with started(brain), torch.set_grad_enabled(training):
        loss = brain.fit_batch(batch) if training else brain.evaluate_batch(batch, stage=stage)
    if not diagnosis.is_finite(loss):
        raise diagnosis.NotFiniteError("The loss is NaN or infinite.")


def _step(brain: Brain, root: torch.nn.Module, stage: Stage, batch: Any) -> None:
    training = stage == Stage.TRAIN
    dtype = _DTYPES.get(brain.precision if training else brain.eval_precision)
    autocast = torch.autocast(torch.device(brain.device).type, dtype) if dtype else nullcontext()
    brain.step = 1
    root.zero_grad(set_to_none=True)
    with torch.set_grad_enabled(training), autocast, diagnosis.watch_for_nan(root) as culprits:
        loss = brain.compute_objectives(brain.compute_forward(batch, stage), batch, stage)
    if not diagnosis.is_finite(loss):
        raise diagnosis.NotFiniteError("The loss is NaN or infinite.", next(iter(culprits), None))
    terms = [term.sum() for term in diagnosis.tensors_in(loss) if term.requires_grad]
    if terms:
        torch.autograd.backward(terms)
        # Backward runs from the last layer to the first, so the last bad gradient is the source.
        for path, parameter in reversed(list(root.named_parameters())):
            if not diagnosis.is_finite(parameter.grad):
                module = path.rpartition(".")[0]
                raise diagnosis.NotFiniteError(f"The gradient of {path} is not finite.", module)


def _remedy(error: Exception, stage: Stage) -> str:
    if isinstance(error, InputTooShortError):
        return "Remove the empty utterances; `robust-sb check` lists them."
    if diagnosis.is_too_short(error):
        remedy = (
            "The batch is too short for this layer. Replace `speechbrain` with `robust_sb` in the "
            "model's class path (`robust-sb check` prints the lines), or call robust_sb.convert"
        )
        return remedy + ("." if stage == Stage.TEST else "; or filter with MinLengthSampler.")
    if diagnosis.is_out_of_memory(error):
        return "Lower the batch size or max_batch_length, or split the longest utterances."
    if isinstance(error, diagnosis.NotFiniteError):
        return (
            "Look for empty audio or text with `robust-sb check`. robust_sb.convert and "
            "robust_sb.nnet.losses keep short and empty rows finite."
        )
    return (
        "This is not a known length fault, and the run would meet it too. If only the shortest "
        "batch fails, try robust_sb.convert and robust_sb.decoders; otherwise correct the recipe."
    )


def _loader(brain: Brain, stage: Stage, data: Any, options: Mapping[str, Any] | None) -> DataLoader:
    """The loader that the run will use, but with every rank's batches in it."""
    if not is_loader(data):
        launch, brain.distributed_launch = brain.distributed_launch, False
        data = brain.make_dataloader(data, stage, **{**(options or {}), "ckpt_prefix": None})
        brain.distributed_launch = launch
    return innermost(data)


def _enter_first_epoch(brain: Brain) -> int:
    counter = getattr(getattr(brain, "hparams", None), "epoch_counter", None)
    if not isinstance(counter, EpochCounter):
        return 1
    counter.current += 1
    return counter.current


@contextmanager
def _brief_searches(root: torch.nn.Module) -> Iterator[None]:
    """Stop searches early. An untrained decoder never ends, so it would take minutes."""

    def limit(steps_of: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        return 0, min(steps_of(*args)[1], SEARCH_STEPS)

    searchers: list[Any] = [m for m in root.modules() if isinstance(m, S2SBaseSearcher)]
    for searcher in searchers:
        searcher.change_max_decoding_length = partial(limit, searcher.change_max_decoding_length)
    try:
        yield
    finally:
        for searcher in searchers:
            del searcher.change_max_decoding_length


def _recipe_modules(brain: Brain) -> torch.nn.Module:
    """``brain.modules``, plus those that the recipe reaches through ``hparams``, by their keys."""
    root = torch.nn.Module()
    children(root).update(brain.modules.items())
    for key, value in vars(getattr(brain, "hparams", root)).items():
        if isinstance(value, torch.nn.Module):
            children(root).setdefault(key, value)
    return root


def _alone() -> AbstractContextManager[Any]:
    """Turn off SpeechBrain's collective calls, so that a rank that fails cannot hang the others."""
    return getattr(distributed, "MainProcessContext", nullcontext)()


def _from_all_ranks(failures: list[Failure]) -> list[Failure]:
    return list(dict.fromkeys(failure for of_rank in gather(failures) for failure in of_rank))

"""A training loader's place within an epoch, across a restart."""

import logging
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from speechbrain import Brain
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils import checkpoints

from robust_sb.corpus.loaders import innermost, samplers, set_epoch
from robust_sb.running.console import say
from robust_sb.running.settings import changes

logger = logging.getLogger(__name__)

_KEEP_A_PLACE = (SaveableDataLoader, LoopedLoader)


def unsaved_parts(loader: Any, recoverables: Mapping[str, Any]) -> dict[str, Any]:
    """The loader and its sampler, by their names in a checkpoint, unless the recipe saves them."""
    parts = {"dataloader-TRAIN": loader} if isinstance(loader, _KEEP_A_PLACE) else {}
    for sampler in samplers(loader):
        if checkpoints.get_default_hook(sampler, checkpoints.DEFAULT_SAVE_HOOKS):
            parts.setdefault("sampler-TRAIN", sampler)
    saved = {id(part) for part in recoverables.values()}
    return {n: part for n, part in parts.items() if n not in recoverables and id(part) not in saved}


def save_from_now_on(
    checkpointer: Any, parts: Mapping[str, Any], checkpoint: Any, end_of_epoch: bool
) -> None:
    """Make ``parts`` recoverables once the recipe has recovered, and load those that it saved."""
    for name, part in parts.items():
        checkpointer.add_recoverable(name, part, _load_nothing, optional_load=True)
        if checkpoint is not None and name in checkpoint.paramfiles:
            load = checkpoints.get_default_hook(part, checkpoints.DEFAULT_LOAD_HOOKS)
            load(part, checkpoint.paramfiles[name], end_of_epoch)


def is_same_epoch(checkpoint: Any, saved: Mapping[str, Any] | None, now: Mapping[str, Any]) -> bool:
    """Whether the batches are those among which ``checkpoint`` was saved. Says so if not."""
    if saved is None:
        logger.warning(
            "%s was saved in mid-epoch without its settings. If the batch size, the data or "
            "the number of processes has changed since, this epoch repeats or skips data.",
            checkpoint.path,
        )
    elif reasons := changes(saved, now):
        say(
            f"{checkpoint.path} was saved in mid-epoch, and {'; '.join(reasons)}. Going on from "
            "its weights, with the epoch's data from the start."
        )
        return False
    return True


def warn_if_placeless(checkpoint: Any, loader: Any, recoverables: Mapping[str, Any]) -> None:
    """Say that a loader whose place is not in the checkpoint starts over, as it does on stock."""
    if not any(part is loader or part is innermost(loader) for part in recoverables.values()):
        logger.warning(
            "%s was saved in mid-epoch, but this %s keeps no position in it, so the epoch's "
            "batches start again. A loader from the Brain's make_dataloader keeps one.",
            checkpoint.path,
            type(loader).__name__,
        )


def start_over(brain: Brain, loader: Any) -> None:
    """Forget a recovered place, and the steps and loss that led to it."""
    brain.step, brain.avg_train_loss = 0, 0.0
    forget_place(loader)


def forget_place(loader: Any) -> None:
    """Drop a recovered position, which would skip batches of the next pass."""
    if isinstance(loader, LoopedLoader):
        loader.step = 0
    if isinstance(inner := innermost(loader), SaveableDataLoader):
        inner._speechbrain_recovery_skip_to = None


def recall_the_count(loader: Any, file: Path) -> None:
    """Have a loader that skipped its pass save the number of batches that it saved to ``file``."""
    if isinstance(loader, SaveableDataLoader) and (count := file.read_text("utf-8")).isdigit():
        loader._speechbrain_iterator = SimpleNamespace(_num_yielded=int(count))


def return_to_place(looped: Any, tell_epoch: bool) -> None:
    """Take up a ``LoopedLoader``'s pass. Stock restores the counts, and starts the data over."""
    if not isinstance(looped, LoopedLoader) or looped.iterator is not None:
        return
    inner = looped.loader
    if isinstance(inner, SaveableDataLoader) and (done := looped.total_steps % len(inner)):
        if tell_epoch:
            set_epoch(inner, (looped.total_steps - done) // looped.epoch_length + 1)
        inner._speechbrain_recovery_skip_to = done
        looped.iterator = iter(inner)


def _load_nothing(part: Any, path: Any, end_of_epoch: bool) -> None:
    """A load hook that does nothing, so that no sampler refuses a later load of the weights."""

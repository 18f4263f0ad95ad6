"""The epochs of one ``fit``, each saved before its validation and taken up there after a stop.

A restart follows stock's path, with one difference: where the stopped epoch's batches would be
trained again, their result is loaded. So the recipe's hooks are called as on stock. If that result
cannot be used, everything is put back and the run goes on as stock's would.
"""

import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from speechbrain import Brain
from speechbrain.utils import checkpoints as stock
from speechbrain.utils.distributed import if_main_process
from speechbrain.utils.epoch_loop import EpochCounter

from robust_sb.core.diagnosis import describe, is_out_of_memory
from robust_sb.core.ranks import gather, rank, without_collectives, world_size
from robust_sb.running.changes import Changes
from robust_sb.running.position import changes, optimizer_settings, restore_batch_count
from robust_sb.running.remembering import record_in
from robust_sb.running.script import say
from robust_sb.utils.checkpoints.private import PrivateCheckpoint

logger = logging.getLogger(__name__)

_BEFORE = "before"  # A subfolder for the recoverables as stock's resume left them.


class Epochs:
    """Stands in for ``fit``'s epoch counter. ``watched`` names what training may change."""

    def __init__(
        self,
        brain: Brain,
        counter: Any,
        private: PrivateCheckpoint,
        settings: Mapping[str, Any],
        watched: Mapping[str, Any],
    ) -> None:
        self.brain, self.counter, self.private = brain, counter, private
        self.settings, self.watched = dict(settings), watched
        self.changes: Changes | None = None
        self.is_resuming = False  # In the epoch that the private checkpoint holds.
        self.is_abandoned = False  # That epoch's remaining stages are to be skipped.
        self.is_saved = False
        self.has_warned = False

    def __iter__(self) -> Iterator[Any]:
        """The epochs, from the stopped one on. The recipe has loaded its checkpoint by now."""
        epochs = self.counter
        # Any other counter can neither be moved on without its epochs, nor be started again.
        is_watched = isinstance(epochs, EpochCounter | Sequence) and self._watch()
        if is_watched and (stopped := self._stopped_epoch()) is not None:
            epochs, self.is_resuming = iter(epochs), True
            while next(epochs) != stopped:
                pass
            yield stopped
            epochs = self.counter if self.is_abandoned else epochs
            self.end_epoch()
        for epoch in epochs:
            yield epoch
            self.end_epoch()

    def end_epoch(self) -> None:
        """Delete the private checkpoint, which is not needed once validation is over."""
        self.is_resuming = self.is_abandoned = self.is_saved = False
        if if_main_process():
            self.private.remove()

    def batches(self, loader: Any, epoch: int) -> Iterator[Any]:
        """The loader's batches. After the last, and so before ``on_stage_end``, it saves."""
        is_watched = self.changes is not None and type(epoch) is int
        if self.changes is not None:
            self.changes.begin_batches()
        for batch in loader:
            if is_watched and self.brain._optimizer_step_limit_exceeded:
                self._save(epoch)  # Stock leaves the loop at this batch.
            yield batch
        if is_watched:
            self._save(epoch)

    def load(self, epoch: int) -> None:
        """Put the result of the stopped epoch's batches in place."""

        def load() -> None:
            # With more processes than before, the new ones take the first one's.
            files = map(self.private.changes, (rank(), 0))
            if (path := next((file for file in files if file.exists()), None)) and self.changes:
                with open(path, "rb") as file:
                    self.changes.load(file)
            for name, saved in self.private.load_recoverables().items():
                restore_batch_count(self.brain.checkpointer.recoverables.get(name), saved)

        if error := _first_error(load):
            raise _UnusableError(error)
        say(
            f"Epoch {epoch} is trained already. Going on with its validation. To train it again, "
            f"delete {self.private.path}."
        )

    @contextmanager
    def stage(self) -> Iterator[None]:
        """Surrounds training and validation, so that a resume never fails where stock's works."""
        try:
            yield
        except _UnusableError as error:
            self._abandon(str(error))
        except Exception as error:
            cause = describe(error)
            if self.is_saved and if_main_process():
                self.private.failure = _without_numbers(cause)
            if not self.is_resuming or is_out_of_memory(error) or not self.private.path.exists():
                raise
            if _without_numbers(cause) == self.private.failure:  # The first run failed so too.
                raise
            if world_size() > 1:  # The other processes cannot be called back.
                self.private.remove()
                logger.error("The next start will train this epoch again, as SpeechBrain would.")
                raise
            self._abandon(f"the recipe then raised {cause}")

    def _watch(self) -> bool:
        recoverables = self.brain.checkpointer.recoverables
        self.settings |= optimizer_settings(recoverables)

        def watch() -> None:
            self.changes = Changes(self.watched, _covered(self.brain.checkpointer))

        if error := _first_error(watch):
            self.changes = None
            self._warn(error)
        return not error

    def _save(self, epoch: int) -> None:
        def write() -> None:
            self.private.save_recoverables()
            if if_main_process():
                record_in(self.private.path, self.brain.checkpointer)
            with open(self.private.changes(rank()), "wb") as file:
                self.changes.dump(file)  # type: ignore[union-attr]

        def finish() -> None:
            if if_main_process():
                newest = newest_checkpoint(self.brain.checkpointer)
                self.private.finish(epoch, self.settings, newest and newest.path.name, time.time())
                size = sum(file.stat().st_size for file in self.private.path.iterdir())
                if shutil.disk_usage(self.private.path).free < size:
                    raise OSError("it leaves no room on the disk for the recipe's own")

        # The first exchange also makes sure that the main process has deleted the earlier one.
        gather(None)
        error = _first_error(write) or _first_error(finish)
        self.is_saved = not error
        if error:
            self.private.remove()
            self._warn(error)

    def _warn(self, error: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            say(
                f"Could not save before validation ({error}). The run goes on, and a stop in "
                "validation will cost the epoch, as it does without us."
            )

    def _stopped_epoch(self) -> int | None:
        """The epoch in whose validation an earlier process stopped, if this run is the same one."""
        about = gather(self.private.about())[0]
        newest = newest_checkpoint(self.brain.checkpointer)
        if about is None or (newest is not None and newest.meta["unixtime"] > about["time"]):
            self._discard(None)
            return None

        def check() -> None:
            if reason := self._why_unusable(about):
                raise _UnusableError(reason)

        if reason := _first_error(check) or _first_error(
            partial(self.private.save_recoverables, _BEFORE)
        ):
            self._discard(reason)
            return None
        return about["epoch"]

    def _why_unusable(self, about: Mapping[str, Any]) -> str | None:
        epoch, after, counter = about["epoch"], about["after"], self.counter
        if isinstance(counter, EpochCounter):
            is_over = getattr(counter, "should_stop", False)
            counter = () if is_over else range(counter.current + 1, counter.limit + 1)
        if epoch not in counter:
            return f"epoch {epoch} is not among those to come"
        if after and not (self.brain.checkpointer.checkpoints_dir / after).exists():
            return f"{after}, which came before it, has been removed"
        return "; ".join(changes(about["settings"], self.settings)) or self.private.damage()

    def _discard(self, reason: str | None) -> None:
        if reason:
            say(
                f"Cannot go on from the checkpoint before validation: {reason}. Resuming as "
                "SpeechBrain would, which trains that epoch again."
            )
        gather(None)  # No process is still reading it.
        if if_main_process():
            self.private.remove()

    def _abandon(self, reason: str) -> None:
        """Go back to where stock's resume stood before the first epoch."""
        assert self.changes is not None
        self.changes.revert()  # Training may have replaced a recoverable.
        self.private.load_recoverables(_BEFORE)
        self.changes.revert()
        self.is_abandoned = True
        self._discard(reason)


class _UnusableError(Exception):
    """The private checkpoint cannot be used. Every process raises this together."""


def newest_checkpoint(checkpointer: stock.Checkpointer) -> Any:
    """The recipe's newest checkpoint that is whole, or ``None``."""
    return max(checkpointer.list_checkpoints(), key=stock.ckpt_recency, default=None)


def _first_error(action: Callable[[], None]) -> str | None:
    """Call ``action`` in each process, and tell all of them why it failed in any."""
    reason = None
    try:
        with without_collectives():
            action()
    except Exception as error:
        reason = str(error) if isinstance(error, _UnusableError) else describe(error)[:300]
    return next(filter(None, gather(reason)), None)


def _without_numbers(cause: str) -> str:
    """An error without its sizes and addresses, which differ from run to run."""
    return re.sub(r"0x\w+|\d+", "", cause)


def _covered(checkpointer: stock.Checkpointer) -> list[Any]:
    """The weights and optimisers whose whole state stock's own hook saves."""
    covered: list[Any] = []
    for name, part in checkpointer.recoverables.items():
        hook = stock.get_default_hook(part, stock.DEFAULT_LOAD_HOOKS)
        if hook is stock.torch_recovery and name not in checkpointer.custom_load_hooks:
            if isinstance(part, torch.nn.Module):
                covered += part.parameters()
            elif isinstance(part, torch.optim.Optimizer):
                covered.append(part)
    return covered

"""A ``Brain`` mixin with which neither a failed validation nor a kill costs an epoch."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import speechbrain as sb
from speechbrain.core import INTRA_EPOCH_CKPT_FLAG
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils import checkpoints
from torch.utils.data import DataLoader

from robust_sb.utils.checkpoints import Checkpointer

logger = logging.getLogger(__name__)

TRAINED_EPOCH = "trained-epoch"


class ResumableMixin(sb.Brain):
    """Saves before each validation, and resumes from the last whole checkpoint.

    List it before ``Brain``, or before your own subclass of it. A restart after a failed validation
    calls ``on_stage_start`` and ``on_stage_end`` for training with the saved loss and no batches,
    then validates. The mixin also

    * makes a stock checkpointer a ``robust_sb.utils.checkpoints.Checkpointer``;
    * saves the training sampler's state, and tells it the epoch with or without DDP;
    * holds a mid-epoch checkpoint back until accumulated gradients have been applied.

    Example
    -------
    >>> class ASR(ResumableMixin, sb.Brain):
    ...     pass  # compute_forward and compute_objectives as usual
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for hook in ("_fit_train", "_should_save_intra_epoch_ckpt"):
            if not hasattr(sb.Brain, hook):
                raise RuntimeError(
                    f"SpeechBrain {sb.__version__} has no Brain.{hook}, which ResumableMixin "
                    "extends. Install a version from 1.0.0 to 1.1.x."
                )
        super().__init__(*args, **kwargs)
        if self.checkpointer is None:
            raise ValueError("ResumableMixin has nowhere to save. Pass checkpointer= to the Brain.")
        if type(self.checkpointer) is checkpoints.Checkpointer:
            self.checkpointer.__class__ = Checkpointer

    def fit(
        self,
        epoch_counter: Any,
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: dict[str, Any] | None = None,
        valid_loader_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """As stock. A loader that you built yourself has its position saved too."""
        if self.test_only:
            return super().fit(epoch_counter, train_set)
        if not isinstance(train_set, DataLoader | LoopedLoader):
            options = train_loader_kwargs or {}
            train_set = self.make_dataloader(train_set, stage=sb.Stage.TRAIN, **options)
        saved = self.checkpointer.recoverables
        is_saved = any(train_set is part for part in saved.values())
        if isinstance(train_set, SaveableDataLoader | LoopedLoader) and not is_saved:
            self.checkpointer.add_recoverable("dataloader-TRAIN", train_set)
        for sampler in _samplers(train_set):
            if checkpoints.get_default_hook(sampler, checkpoints.DEFAULT_SAVE_HOOKS):
                self.checkpointer.add_recoverable("sampler-TRAIN", sampler, optional_load=True)
                break
        super().fit(epoch_counter, train_set, valid_set, progressbar, {}, valid_loader_kwargs or {})

    def on_evaluate_start(self, *args: Any, **kwargs: Any) -> None:
        """As stock, but a checkpoint's training step does not count towards the test loss."""
        super().on_evaluate_start(*args, **kwargs)
        self.step = 0

    def _fit_train(self, train_set: Any, epoch: int, enable: bool) -> None:
        for sampler in _samplers(train_set):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        newest = self.checkpointer.find_checkpoint() if self.step > 0 else None
        if newest is not None and newest.meta.get(TRAINED_EPOCH) == epoch:
            logger.info("Epoch %d is trained already. Going on with its validation.", epoch)
            train_set._speechbrain_recovery_skip_to = None  # Or it would skip the next epoch.
            super()._fit_train([], epoch, False)
        else:
            batches = _Epoch(train_set, lambda: self._save_before_validation(epoch))
            super()._fit_train(batches, epoch, enable)

    def _save_before_validation(self, epoch: int) -> None:
        # This precedes on_stage_end, so that what it changes is changed once across a restart.
        self.checkpointer.save_and_keep_only(
            meta={INTRA_EPOCH_CKPT_FLAG: True, TRAINED_EPOCH: epoch},
            end_of_epoch=False,
            ckpt_predicate=lambda checkpoint: INTRA_EPOCH_CKPT_FLAG in checkpoint.meta,
            verbosity=logging.DEBUG,
        )

    def _should_save_intra_epoch_ckpt(self, *args: Any, **kwargs: Any) -> bool:
        if self.step % self.grad_accumulation_factor != 0:
            return False
        # The step limit leaves the epoch before the loader runs out.
        return self._optimizer_step_limit_exceeded or super()._should_save_intra_epoch_ckpt(
            *args, **kwargs
        )


class _Epoch:
    """A loader's batches, and a call once the last has been trained on."""

    def __init__(self, loader: Any, finish: Callable[[], None]) -> None:
        self.loader = loader
        self.finish = finish

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader
        self.finish()


def _samplers(loader: Any) -> Iterator[Any]:
    """A loader's sampler and those that it wraps, from the outside in."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)

"""A ``Brain`` mixin with which neither a failed validation nor a kill costs an epoch."""

import logging
from collections.abc import Iterator
from typing import Any

import speechbrain as sb
from speechbrain.core import INTRA_EPOCH_CKPT_FLAG
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils import checkpoints

from robust_sb.compat.upstream import check_names
from robust_sb.corpus.loaders import is_loader, samplers, set_epoch
from robust_sb.running.bad_audio import SkipBadAudioMixin
from robust_sb.running.settings import changes, epoch_settings
from robust_sb.utils.checkpoints import SETTINGS, Checkpointer

logger = logging.getLogger(__name__)

TRAINED_EPOCH = "trained-epoch"


class ResumableMixin(SkipBadAudioMixin):
    """Saves before each validation, and resumes from the last whole checkpoint.

    List it before ``Brain``, or before your own subclass of it. A restart after a failed validation
    calls ``on_stage_start`` and ``on_stage_end`` for training with the saved loss and no batches,
    then validates. The mixin also

    * makes a stock checkpointer a ``robust_sb.utils.checkpoints.Checkpointer``;
    * saves the training sampler's state, and tells it the epoch with or without DDP;
    * holds a mid-epoch checkpoint back until accumulated gradients have been applied;
    * raises ``ValueError`` rather than resume in mid-epoch with other batches or other data;
    * returns to its place in the data with ``looped_nominal_epoch``;
    * leaves out bad audio, as ``SkipBadAudioMixin`` does.

    It can also be put into the class of a Brain that is already built. If that Brain has no
    checkpointer, only the last point applies.

    Example
    -------
    >>> class ASR(ResumableMixin, sb.Brain):
    ...     pass  # compute_forward and compute_objectives as usual
    """

    _tells_epoch = True  # Without DDP, stock tells it only to a sampler that it made itself.
    _fits_running = 0
    _resumed_from: Any = None  # The checkpoint, until the first epoch has taken it up.
    _unsaved_epoch: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_names(sb.Brain)
        super().__init__(*args, **kwargs)
        if self.checkpointer is None:
            raise ValueError("ResumableMixin has nowhere to save. Pass checkpointer= to the Brain.")
        self._seal_checkpoints()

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
        check_names(sb.Brain, SaveableDataLoader, LoopedLoader)
        self._seal_checkpoints()
        options = train_loader_kwargs or {}
        self._fits_running += 1
        try:
            if self._is_resumable and not self.test_only:
                if not is_loader(train_set):
                    train_set = self.make_dataloader(train_set, stage=sb.Stage.TRAIN, **options)
                self._register(train_set)
            super().fit(
                epoch_counter, train_set, valid_set, progressbar, options, valid_loader_kwargs or {}
            )
        finally:
            self._fits_running -= 1

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As stock, from a checkpoint that is whole."""
        self._seal_checkpoints()
        return super().evaluate(*args, **kwargs)

    def on_evaluate_start(self, *args: Any, **kwargs: Any) -> None:
        """As stock, but a checkpoint's training step does not count towards the test loss."""
        super().on_evaluate_start(*args, **kwargs)
        self.step = 0

    @property
    def _is_resumable(self) -> bool:
        # Some GAN recipes call fit from within an epoch. The inner epochs are not the run's.
        return self.checkpointer is not None and self._fits_running <= 1

    def _seal_checkpoints(self) -> None:
        if type(self.checkpointer) is checkpoints.Checkpointer:
            check_names(checkpoints.Checkpointer)
            self.checkpointer.__class__ = Checkpointer

    def _register(self, loader: Any) -> None:
        """Have the loader's position saved, with all that gives it its meaning."""
        checkpointer = self.checkpointer
        self._resumed_from = checkpointer.find_checkpoint()
        checkpointer.settings = epoch_settings(loader, getattr(self, "hparams", None))
        is_saved = any(loader is part for part in checkpointer.recoverables.values())
        if isinstance(loader, SaveableDataLoader | LoopedLoader) and not is_saved:
            checkpointer.add_recoverable("dataloader-TRAIN", loader)
        for sampler in samplers(loader):
            if checkpoints.get_default_hook(sampler, checkpoints.DEFAULT_SAVE_HOOKS):
                checkpointer.add_recoverable(
                    "sampler-TRAIN", sampler, self._load_sampler, optional_load=True
                )
                break

    def _load_sampler(self, sampler: Any, path: Any, end_of_epoch: bool) -> None:
        is_trained = self._resumed_from is not None and TRAINED_EPOCH in self._resumed_from.meta
        load = checkpoints.get_default_hook(sampler, checkpoints.DEFAULT_LOAD_HOOKS)
        load(sampler, path, end_of_epoch or is_trained)

    def _fit_train(self, train_set: Any, epoch: int, enable: bool) -> None:
        if not self._is_resumable:
            return super()._fit_train(train_set, epoch, enable)
        checkpoint, self._resumed_from = self._resumed_from, None
        is_under_way = (
            checkpoint is not None and self.step > 0 and not checkpoint.meta["end-of-epoch"]
        )
        is_trained = is_under_way and checkpoint.meta.get(TRAINED_EPOCH) == epoch
        if is_under_way and not is_trained:
            self._check_place(checkpoint, train_set)
        if checkpoint is not None and isinstance(train_set, LoopedLoader):
            _return_to_place(train_set, self._tells_epoch or self.train_sampler is not None)
        if self._tells_epoch:
            set_epoch(train_set, epoch)
        if is_trained:
            logger.info("Epoch %d is trained already. Going on with its validation.", epoch)
            _end_epoch(train_set)
            train_set, enable = [], False
        self._unsaved_epoch = None if is_trained else epoch
        super()._fit_train(train_set, epoch, enable)

    def _check_place(self, checkpoint: Any, loader: Any) -> None:
        saved = checkpoint.meta.get(SETTINGS)
        if not isinstance(loader, SaveableDataLoader | LoopedLoader):
            logger.warning(
                "%s was saved in mid-epoch, but a %s keeps no position, so the epoch's batches "
                "start again. SpeechBrain's SaveableDataLoader keeps one.",
                checkpoint.path,
                type(loader).__name__,
            )
        elif saved is None:
            logger.warning(
                "%s was saved in mid-epoch without its settings. If the batch size, the data or "
                "the number of processes has changed since, this epoch repeats or skips data.",
                checkpoint.path,
            )
        elif reasons := changes(saved, self.checkpointer.settings):
            raise ValueError(
                f"Cannot resume in mid-epoch from {checkpoint.path}: {'; '.join(reasons)}. The "
                "rest of the epoch would not be the one that was begun. Finish it with the earlier "
                "settings, or move that checkpoint away to go back to the one before it."
            )

    def _batches(self, loader: Any, stage: sb.Stage) -> Iterator[Any]:
        yield from super()._batches(loader, stage)
        if stage == sb.Stage.TRAIN and self._is_resumable and self._unsaved_epoch is not None:
            # This precedes on_stage_end, so that what it changes is changed once across a restart.
            self.checkpointer.save_and_keep_only(
                meta={INTRA_EPOCH_CKPT_FLAG: True, TRAINED_EPOCH: self._unsaved_epoch},
                end_of_epoch=False,
                ckpt_predicate=lambda checkpoint: INTRA_EPOCH_CKPT_FLAG in checkpoint.meta,
                verbosity=logging.DEBUG,
            )

    def _should_save_intra_epoch_ckpt(self, *args: Any, **kwargs: Any) -> bool:
        if self.checkpointer is None or self.step % self.grad_accumulation_factor != 0:
            return False
        # The step limit leaves the epoch before the loader runs out.
        return self._optimizer_step_limit_exceeded or super()._should_save_intra_epoch_ckpt(
            *args, **kwargs
        )


def _end_epoch(loader: Any) -> None:
    """Drop a recovered position at the end of an epoch, which would skip the next one."""
    if isinstance(loader, LoopedLoader):
        loader.step = 0
    else:
        loader._speechbrain_recovery_skip_to = None


def _return_to_place(looped: LoopedLoader, tell_epoch: bool) -> None:
    """Take up the pass that was under way. Stock restores the counts, and starts the data over."""
    inner = looped.loader
    if looped.iterator is not None or not isinstance(inner, SaveableDataLoader):
        return
    if done := looped.total_steps % len(inner):
        if tell_epoch:
            set_epoch(inner, (looped.total_steps - done) // looped.epoch_length + 1)
        inner._speechbrain_recovery_skip_to = done
        looped.iterator = iter(inner)

"""A layer beneath ``Brain.fit`` with which a stop in validation costs no epoch."""

from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import speechbrain as sb
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import if_main_process

from robust_sb.compat import stored
from robust_sb.compat.upstream import check_names
from robust_sb.core.context import setting
from robust_sb.core.ranks import gather, world_size
from robust_sb.corpus.loaders import LoaderProxy, set_epoch
from robust_sb.running import position
from robust_sb.running.bad_audio import SkipBadAudioMixin
from robust_sb.running.epochs import Epochs, newest_checkpoint
from robust_sb.running.hooks import BrainHooks, Method
from robust_sb.running.position import batch_settings, data_settings
from robust_sb.utils.checkpoints import RUN, SETTINGS, Checkpointer
from robust_sb.utils.checkpoints.private import PRIVATE, PrivateCheckpoint, remove

# How many fits have ended in each folder. Scripts train several folds or models in one.
_ended: Counter[Path] = Counter()
# Those that have begun under `robust-sb run`, where a second fit is never a restart of the first.
# Each is noted by its folder, and by whether that is to keep its seals.
_begun: ContextVar[list[tuple[Path, bool]] | None] = ContextVar("fits begun", default=None)
_running: "ContextVar[tuple[_Fit | None, ...]]" = ContextVar("fits", default=())


class _Fit:
    """One call of ``Brain.fit``."""

    def __init__(self, brain: sb.Brain, counter: Any, train_set: Any, options: Any) -> None:
        self.brain, self.checkpointer = brain, brain.checkpointer
        self.has_mixin = isinstance(brain, ResumableMixin)
        self.has_begun = False
        self.folder = Path(self.checkpointer.checkpoints_dir).absolute()
        self.settings = data_settings(train_set, getattr(brain, "hparams", None))
        number = _ended[self.folder]
        if (begun := _begun.get()) is not None:
            number = sum(folder == self.folder for folder, _ in begun)
            begun.append((self.folder, not getattr(self.checkpointer, "is_invisible", True)))
        self.private = PrivateCheckpoint(self.checkpointer, number)
        watched = {"brain": brain, "counter": counter, "data": train_set, "options": options}
        self.epochs = Epochs(brain, counter, self.private, self.settings, watched)
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer.settings = self.settings

    def train(self, stock: Method, train_set: Any, epoch: int, enable: bool) -> None:
        loader = train_set
        while isinstance(loader, LoaderProxy):
            loader = loader.loader
        if not self.has_begun:
            self._resume_data(loader)
        if self.has_mixin:  # Without DDP, stock tells it only to a sampler that it made itself.
            set_epoch(loader, epoch)

        def load_in_place_of_batches() -> Iterator[Any]:
            self.epochs.load(epoch)
            position.forget_position(loader)
            position.restore_position(loader, self._sets_epoch)
            return iter(())

        with self.epochs.stage():
            if self.epochs.is_resuming:
                stock(LoaderProxy(train_set, load_in_place_of_batches), epoch, False)
            else:
                batches = partial(self.epochs.batches, train_set, epoch)
                stock(LoaderProxy(train_set, batches), epoch, enable)

    def validate(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        if not self.epochs.is_abandoned:
            with self.epochs.stage():
                stock(*args, **kwargs)
        if self.epochs.is_abandoned:
            self.has_begun = False

    def end(self) -> None:
        self.epochs.end_epoch()
        _ended[self.folder] += 1
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer.end_fit()

    @property
    def _sets_epoch(self) -> bool:
        return self.has_mixin or self.brain.train_sampler is not None

    def _resume_data(self, loader: Any) -> None:
        """Resume the training data at the position that the recipe's checkpoint saved."""
        self.has_begun = True
        checkpointer, checkpoint = self.checkpointer, newest_checkpoint(self.checkpointer)
        now, saved = batch_settings(loader, self.settings), None
        if isinstance(checkpointer, Checkpointer):
            checkpointer.settings = self.settings | now
            saved = checkpoint and checkpointer.settings_of(checkpoint)
        is_mid_epoch = checkpoint is not None and not checkpoint.meta["end-of-epoch"]
        is_under_way = is_mid_epoch and self.brain.step > 0 and not self.epochs.is_resuming
        keeps_position = is_under_way and position.is_same_epoch(checkpoint, saved, now)
        # A run that was begun with these extras goes on with them.
        if self.has_mixin or (checkpoint is not None and RUN in checkpoint.meta):
            parts = position.unsaved_parts(loader, checkpointer.recoverables)
            position.save_from_now_on(checkpointer, parts, checkpoint, not keeps_position)
            if checkpoint and keeps_position == is_under_way and not self.epochs.is_resuming:
                position.restore_position(loader, self._sets_epoch)
        if keeps_position:
            position.warn_if_no_position(checkpoint, loader, checkpointer.recoverables)
        elif is_under_way:
            position.start_over(self.brain, loader)


def verify_checkpoints(brain: sb.Brain) -> None:
    """Give a stock checkpointer our class. Only with the mixin does it add to what is saved."""
    checkpointer = brain.checkpointer
    if type(checkpointer) is checkpoints.Checkpointer or getattr(
        checkpointer, "is_invisible", False
    ):
        check_names(checkpoints.Checkpointer)
        checkpointer.__class__ = Checkpointer
        checkpointer.is_invisible = not isinstance(brain, ResumableMixin)


def _within(fit: _Fit | None) -> AbstractContextManager[object]:
    return setting(_running, (*_running.get(), fit))


@contextmanager
def counting_fits() -> Iterator[Sized]:
    """Number a script's fits from 0, and yield those that have begun.

    If the script succeeds, our files are deleted, even of a fit that it left by an exception.
    """
    with setting(_begun, []) as begun:
        assert begun is not None
        try:
            yield begun
        except SystemExit as error:
            if not error.code:
                _clean_up(begun)
            raise
        _clean_up(begun)


def _clean_up(begun: list[tuple[Path, bool]]) -> None:
    for folder, keeps_seals in begun if if_main_process() else ():
        for path in (folder / PRIVATE).glob("fit-*" if keeps_seals else "*"):
            remove(path)


def is_within_an_epoch() -> bool:
    """Whether a fit that is called now would be an inner one."""
    return any(fit is None or fit.has_begun for fit in _running.get())


def suspended() -> AbstractContextManager[object]:
    """Within this, no Brain saves, loads or deletes a private checkpoint."""
    return _within(None)


def _make_private(checkpointer: Any, even_if_alone: bool) -> None:
    """Move an earlier release's checkpoint before validation out from among the recipe's."""
    found = checkpointer.list_checkpoints()
    gather(None)  # Every process has seen the folder as it was.
    if if_main_process() and (even_if_alone or len(found) > 1):
        for checkpoint in sorted(found, key=checkpoints.ckpt_recency):
            if (epoch := stored.epoch_before_validation(meta := checkpoint.meta)) is not None:
                private = PrivateCheckpoint(checkpointer, 0)
                private.take(checkpoint)
                private.finish(epoch, meta.get(SETTINGS, {}), None, meta["unixtime"])
    gather(None)


def _fit(
    stock: Method, brain: sb.Brain, epoch_counter: Any, train_set: Any, *args: Any, **kwargs: Any
) -> Any:
    verify_checkpoints(brain)
    fit = None
    # Some GAN recipes call fit from within an epoch. The inner epochs are not the run's.
    if _has_folder(brain) and not (brain.test_only or _running.get()):
        check_names(SaveableDataLoader, LoopedLoader)
        _make_private(brain.checkpointer, even_if_alone=True)
        fit = _Fit(brain, epoch_counter, train_set, (args, kwargs))
    with _within(fit):
        result = stock(fit.epochs if fit else epoch_counter, train_set, *args, **kwargs)
    if fit:
        fit.end()
    return result


def _stage(name: str, stock: Method, brain: sb.Brain, *args: Any, **kwargs: Any) -> Any:
    fit = _running.get()[-1] if _running.get() else None
    is_ours = fit is not None and fit.brain is brain
    return getattr(fit, name)(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)


def _evaluate(stock: Method, brain: sb.Brain, *args: Any, **kwargs: Any) -> Any:
    verify_checkpoints(brain)
    # Not every process need evaluate, so several cannot wait for each other here.
    if _has_folder(brain) and world_size() == 1 and not _running.get():
        _make_private(brain.checkpointer, even_if_alone=False)
    return stock(*args, **kwargs)


def _has_folder(brain: sb.Brain) -> bool:
    return isinstance(brain.checkpointer, checkpoints.Checkpointer)


_train, _validate = partial(_stage, "train"), partial(_stage, "validate")
RESUMING = BrainHooks(fit=_fit, _fit_train=_train, _fit_valid=_validate, evaluate=_evaluate)


class ResumableMixin(SkipBadAudioMixin):
    """Saves before each validation, and resumes from the last whole checkpoint.

    List it before ``Brain``, or before your own subclass of it. Either way it works beneath your
    methods. As under ``robust-sb run``, the checkpoint before validation is private, a changed
    batch size starts the epoch's data again, and bad audio is left out. The mixin also

    * makes a stock checkpointer a ``robust_sb.utils.checkpoints.Checkpointer``;
    * saves the place of a loader that you built yourself, and of a ``looped_nominal_epoch``;
    * saves the training sampler's state, and tells it the epoch with or without DDP;
    * holds a mid-epoch checkpoint back until accumulated gradients have been applied.

    It can also be put into the class of a Brain that is already built. If that Brain has no
    checkpointer, it only leaves out bad audio.

    Example
    -------
    >>> class ASR(ResumableMixin, sb.Brain):
    ...     pass  # compute_forward and compute_objectives as usual
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        RESUMING.install_in(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_names(sb.Brain)
        super().__init__(*args, **kwargs)
        if self.checkpointer is None:
            raise ValueError("ResumableMixin has nowhere to save. Pass checkpointer= to the Brain.")
        verify_checkpoints(self)

    def on_evaluate_start(self, *args: Any, **kwargs: Any) -> Any:
        """As stock, but a checkpoint's training step does not count towards the test loss."""
        result = super().on_evaluate_start(*args, **kwargs)
        self.step = 0
        return result

    def _should_save_intra_epoch_ckpt(self, *args: Any, **kwargs: Any) -> bool:
        is_applied = self.step % self.grad_accumulation_factor == 0
        return is_applied and super()._should_save_intra_epoch_ckpt(*args, **kwargs)

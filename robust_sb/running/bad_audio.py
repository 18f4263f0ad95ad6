"""A ``Brain`` mixin that names the utterances with bad samples and leaves them out."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import speechbrain as sb
from speechbrain.dataio.batch import PaddedBatch

from robust_sb.compat.upstream import check_names
from robust_sb.core.ranks import world_size
from robust_sb.corpus.loaders import Relay, is_loader, samplers, second_pass
from robust_sb.running.rows import bad_rows, select_rows

logger = logging.getLogger(__name__)


class SkipBadAudioMixin(sb.Brain):
    """Takes utterances with NaN, infinite or absurd samples out of every ``PaddedBatch``.

    This happens between the loader and ``fit_batch`` or ``evaluate_batch``, so they reach no
    statistic, gradient, average or score. A batch with no other rows is skipped and is not a step.
    Two exceptions keep training in shape: a loader with ``drop_last`` gets its batch filled up with
    the batch's good rows, and under DDP another of the process's batches replaces a skipped one.
    A split with no good utterance raises ``ValueError``; under DDP, only that for training does.

    List the mixin before ``Brain``, or before your own subclass of it. It has no ``__init__``, so
    it can also be put into the class of a Brain that is already built.

    Attributes
    ----------
    audio_keys : collection of str, or None
        The batch's fields to look at. By default, all that hold sequences of floats.
    left_out : dict
        For each stage, the IDs that this process left out of its latest pass, with the reasons.

    Example
    -------
    >>> class ASR(SkipBadAudioMixin, sb.Brain):
    ...     pass  # compute_forward and compute_objectives as usual
    """

    audio_keys: Collection[str] | None = None

    @cached_property
    def left_out(self) -> dict[sb.Stage, dict[str, str]]:
        return defaultdict(dict)

    @cached_property
    def _named(self) -> set[tuple[sb.Stage, str]]:
        return set()

    def without_bad_audio(self, batch: Any, stage: sb.Stage, fill: bool = False) -> Any:
        """``batch`` without its bad rows, which go into ``left_out``. ``None`` if all are bad.

        With ``fill``, good rows are repeated so that the batch keeps its size.
        """
        faults = bad_rows(batch, self.audio_keys) if isinstance(batch, PaddedBatch) else {}
        if not faults:
            return batch
        for row, fault in faults.items():
            ids = getattr(batch, "id", None)
            name = f"unnamed {len(self.left_out[stage]) + 1}" if ids is None else str(ids[row])
            self.leave_out(name, fault, stage)
        rows = [row for row in range(len(batch)) if row not in faults]
        if not rows:
            return None
        return select_rows(batch, list(islice(cycle(rows), len(batch))) if fill else rows)

    def leave_out(self, name: str, reason: str, stage: sb.Stage) -> None:
        """Count an utterance as left out of this pass, and log it if that is the first time."""
        self.left_out[stage][name] = reason
        if (stage, name) not in self._named:
            self._named.add((stage, name))
            # An error, since recipes silence the warnings of all processes but the main one.
            message = "%s: leaving out %r: %s. Repair its audio, or take it off the manifest."
            logger.error(message, stage.name.lower(), name, reason)

    def fit(self, *args: Any, **kwargs: Any) -> None:
        """As stock, without the bad utterances."""
        check_names(sb.Brain, PaddedBatch)
        super().fit(*args, **kwargs)

    def evaluate(
        self,
        test_set: Any,
        max_key: str | None = None,
        min_key: str | None = None,
        progressbar: bool | None = None,
        test_loader_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """As stock, without the bad utterances."""
        check_names(PaddedBatch)
        if not is_loader(test_set):
            options = {**(test_loader_kwargs or {}), "ckpt_prefix": None}
            test_set = self.make_dataloader(test_set, sb.Stage.TEST, **options)
        with self._screened(test_set, sb.Stage.TEST) as batches:
            return super().evaluate(batches, max_key, min_key, progressbar)

    def _fit_train(self, train_set: Any, epoch: int, enable: bool) -> None:
        with self._screened(train_set, sb.Stage.TRAIN) as batches:
            super()._fit_train(batches, epoch, enable)

    def _fit_valid(self, valid_set: Any, epoch: int, enable: bool) -> None:
        with self._screened(valid_set, sb.Stage.VALID) as batches:
            super()._fit_valid(batches, epoch, enable)

    @contextmanager
    def _screened(self, loader: Any, stage: sb.Stage) -> Iterator[Relay | None]:
        self.left_out[stage] = {}
        yield None if loader is None else Relay(loader, partial(self._batches, loader, stage))
        if count := len(self.left_out[stage]):
            logger.warning(
                "%s: left out %d utterance(s) with bad audio.", stage.name.lower(), count
            )

    def _batches(self, loader: Any, stage: sb.Stage) -> Iterator[Any]:
        training, is_alone = stage == sb.Stage.TRAIN, world_size() == 1
        fill = training and any(getattr(s, "drop_last", False) for s in samplers(loader))
        spares = self._spares(loader, fill)
        for batch in loader:
            kept = self.without_bad_audio(batch, stage, fill)
            if kept is not None or batch is None:
                yield kept
            elif training and not is_alone:
                yield next(spares)  # The other processes wait for this one's gradients.
        # One of several processes may have been dealt nothing else, while the others have.
        if is_alone and self.step == 0 and self.left_out[stage]:
            raise self._nothing_left(stage)

    def _spares(self, loader: Any, fill: bool) -> Iterator[Any]:
        """The loader's usable batches from its start, over and over."""
        while True:
            found = False
            for batch in second_pass(loader):
                if (kept := self.without_bad_audio(batch, sb.Stage.TRAIN, fill)) is not None:
                    found = True
                    yield kept
            if not found:
                raise self._nothing_left(sb.Stage.TRAIN)

    def _nothing_left(self, stage: sb.Stage) -> ValueError:
        name, reason = next(iter(self.left_out[stage].items()))
        return ValueError(
            f"{stage.name.lower()}: all {len(self.left_out[stage])} utterances have bad audio, "
            f"such as {name!r}: {reason}. Repair the files. If that field is not audio, list those "
            "that are in the Brain's audio_keys."
        )

"""A layer beneath a ``Brain`` that names the utterances with bad samples and leaves them out."""

import copy
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, cycle, islice
from typing import Any

import speechbrain as sb
from speechbrain.dataio.batch import PaddedBatch, PaddedData
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from robust_sb.compat.upstream import check_names
from robust_sb.core.context import working_on
from robust_sb.core.ranks import world_size
from robust_sb.core.snapshot import preserved
from robust_sb.corpus.audio import bad_samples
from robust_sb.corpus.loaders import LoaderProxy, innermost, is_loader, samplers, second_pass
from robust_sb.ragged.tensor import plain
from robust_sb.running.hooks import BrainHooks, Method, arguments_of, notes_on
from robust_sb.swap.brain import carrying_lengths, is_waveform, names_waveform_last

logger = logging.getLogger(__name__)
_MAX_CHANNELS = 16
_MIN_HOP = 16  # Samples in a frame of any feature.


class Screen:
    """Takes bad rows out of batches, and keeps the count."""

    audio_keys: Collection[str] | None = None

    @cached_property
    def left_out(self) -> dict[sb.Stage, dict[str, str]]:
        return defaultdict(dict)

    @cached_property
    def _robust_sb_named(self) -> set[tuple[sb.Stage, str]]:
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
        return with_rows(batch, list(islice(cycle(rows), len(batch))) if fill else rows)

    def leave_out(self, name: str, reason: str, stage: sb.Stage) -> None:
        """Count an utterance as left out of this pass, and log it if that is the first time."""
        self.left_out[stage][name] = reason
        if (stage, name) not in self._robust_sb_named:
            self._robust_sb_named.add((stage, name))
            # An error, since recipes silence the warnings of all processes but the main one.
            message = "%s: leaving out %r: %s. Repair its audio, or take it off the manifest."
            logger.error(message, stage.name.lower(), name, reason)


def screen_of(brain: sb.Brain) -> Screen:
    """The ``Screen`` of a Brain: itself if it has the mixin, else one that is kept beside it."""
    if isinstance(brain, Screen):
        return brain
    screen = notes_on(brain).setdefault("screen", Screen())
    screen.audio_keys = getattr(brain, "audio_keys", None)
    return screen


def _evaluate(stock: Method, brain: sb.Brain, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of("evaluate", args, kwargs)
    if not is_loader(test_set := given.pop("test_set")):
        options = {} if given.get("test_loader_kwargs") is None else given["test_loader_kwargs"]
        options["ckpt_prefix"] = None  # In the caller's dict, as stock sets it.
        test_set = brain.make_dataloader(test_set, sb.Stage.TEST, **options)
    return _run_stage(sb.Stage.TEST, stock, brain, test_set, **given)


def _run_stage(stage: sb.Stage, stock: Method, brain: sb.Brain, *args: Any, **kwargs: Any) -> Any:
    loader = args[0] if args else kwargs.pop(f"{stage.name.lower()}_set")
    check_names(PaddedBatch)
    left_out = screen_of(brain).left_out[stage] = {}
    batches = (
        None if loader is None else LoaderProxy(loader, partial(_batches, brain, loader, stage))
    )
    result = stock(batches, *args[1:], **kwargs)
    if count := len(left_out):
        logger.warning("%s: left out %d utterance(s) with bad audio.", stage.name.lower(), count)
    return result


def _batches(brain: sb.Brain, loader: Any, stage: sb.Stage) -> Iterator[Any]:
    screen, training, is_alone = screen_of(brain), stage == sb.Stage.TRAIN, world_size() == 1
    fill = training and any(getattr(s, "drop_last", False) for s in samplers(loader))
    spares = _spares(screen, loader, fill)
    for batch in loader:
        kept = screen.without_bad_audio(batch, stage, fill)
        if kept is not None or batch is None:
            with working_on(kept):
                yield kept
        elif training and not is_alone:
            yield next(spares)  # The other processes wait for this one's gradients.
        elif not is_alone:  # They may wait for an exchange in this step, whose result is dropped.
            with preserved(brain), suppress(Exception):
                brain.step += 1
                brain.evaluate_batch(with_finite_audio(batch, screen.audio_keys), stage=stage)
    # One of several processes may have been dealt nothing else, while the others have.
    if is_alone and brain.step == 0 and screen.left_out[stage]:
        raise _nothing_left(screen, stage)


def _spares(screen: Screen, loader: Any, fill: bool) -> Iterator[Any]:
    """The loader's usable batches from its start, or else the other processes', over and over."""
    inner = innermost(loader)
    others: Any = ()
    if world_size() > 1 and inner.batch_size and not isinstance(inner.dataset, IterableDataset):
        others = DataLoader(inner.dataset, inner.batch_size, collate_fn=inner.collate_fn)
    while True:
        found = False
        for batch in chain(second_pass(loader), others):
            if (kept := screen.without_bad_audio(batch, sb.Stage.TRAIN, fill)) is not None:
                found = True
                yield kept
        if not found:
            raise _nothing_left(screen, sb.Stage.TRAIN)


def _nothing_left(screen: Screen, stage: sb.Stage) -> ValueError:
    name, reason = next(iter(screen.left_out[stage].items()))
    return ValueError(
        f"{stage.name.lower()}: all {len(screen.left_out[stage])} utterances have bad audio, "
        f"such as {name!r}: {reason}. Repair the files. If that field is not audio, list those "
        "that are in the Brain's audio_keys."
    )


_train, _validate = partial(_run_stage, sb.Stage.TRAIN), partial(_run_stage, sb.Stage.VALID)
SCREENING = BrainHooks(evaluate=_evaluate, _fit_train=_train, _fit_valid=_validate)


class SkipBadAudioMixin(Screen, sb.Brain):
    """Takes utterances with NaN, infinite or absurd samples out of every ``PaddedBatch``.

    This happens between the loader and ``fit_batch`` or ``evaluate_batch``, so they reach no
    statistic, gradient, average or score. A batch with no other rows is skipped and is not a step.
    A loader with ``drop_last`` gets its training batch filled up with the batch's good rows.

    Under DDP every process makes the same calls. In training another batch replaces a skipped one.
    In validation and test it runs with its bad samples zeroed, and the Brain is then put back as
    it was. A split with no good utterance raises ``ValueError``; under DDP, only training's does.

    List the mixin before ``Brain``, or before your own subclass of it. It has no ``__init__``, so
    it can also be put into the class of a Brain that is already built.

    Attributes
    ----------
    audio_keys : collection of str, or None
        The batch's fields to look at. By default the waveforms: floats with a name like ``sig``,
        ``wav``, ``audio`` or ``speech``, a time axis and at most 16 channels. ``robust-sb run``
        reads this attribute from any Brain.
    left_out : dict
        For each stage, the IDs that this process left out of its latest pass, with the reasons.

    Example
    -------
    >>> class ASR(SkipBadAudioMixin, sb.Brain):
    ...     pass  # compute_forward and compute_objectives as usual
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        SCREENING.install_in(cls)


def bad_rows(batch: PaddedBatch, keys: Collection[str] | None = None) -> dict[int, str]:
    """Each bad row's number and fault, from the fields ``keys`` or else the waveforms."""
    faults: dict[int, str] = {}
    for key, field in _audio_fields(batch, keys).items():
        if bad_samples(data := _data(field)):
            counts = counts_of(field).tolist() if isinstance(field, PaddedData) else None
            for row, signal in enumerate(data):
                if fault := bad_samples(signal[: counts[row]] if counts else signal):
                    faults.setdefault(row, f"in {key}, {fault}")
    return faults


def with_finite_audio(batch: PaddedBatch, keys: Collection[str] | None = None) -> PaddedBatch:
    """A copy in which each bad sample has a harmless value."""
    copied = with_rows(batch, range(len(batch)))
    for field in _audio_fields(copied, keys).values():
        _data(field).nan_to_num_(0, 0, 0).clamp_(-1, 1)
    return copied


def with_rows(batch: PaddedBatch, rows: Sequence[int]) -> PaddedBatch:
    """A new batch of these rows, padded to their longest. It carries lengths if ``batch`` does."""
    selected = copy.copy(batch)
    for key, field in fields_of(batch).items():
        setattr(selected, key, select(field, list(rows)))
    selected._PaddedBatch__length = len(rows)
    return carrying_lengths(selected) if getattr(batch, "length_aware", False) else selected


def _audio_fields(batch: PaddedBatch, keys: Collection[str] | None) -> dict[str, Any]:
    """The fields to screen. One on a GPU is passed over, since reading it would mean a wait."""
    fields = {
        key: field
        for key, field in fields_of(batch).items()
        if isinstance(data := _data(field), Tensor) and data.dim() > 1 and data.is_cpu
    }
    if keys is not None:
        return {key: field for key, field in fields.items() if key in keys}
    steps = {
        key: max(data.shape[1:])
        for key, field in fields.items()
        if is_waveform(key, data := _data(field))
        and data.dim() <= 3
        and (data.dim() == 2 or min(data.shape[1:]) <= _MAX_CHANNELS)
    }
    # Beside `sig`, `sig_random` is a waveform and `sig_pitch`, with far fewer steps, is not.
    enough = max(steps.values(), default=0) / _MIN_HOP
    return {key: fields[key] for key in steps if steps[key] > enough or names_waveform_last(key)}


def _data(field: Any) -> Any:
    return field.data if isinstance(field, PaddedData) else field


def fields_of(batch: PaddedBatch) -> dict[str, Any]:
    """A batch's fields by name, as plain tensors."""
    return {key: plain(batch[key]) for key in batch._PaddedBatch__keys}


def counts_of(field: PaddedData) -> Tensor:
    """Each row's number of steps."""
    return (field.lengths.double() * field.data.size(1)).round().long()


def select(field: Any, rows: list[int]) -> Any:
    if isinstance(field, Tensor):
        return field[rows]
    if not isinstance(field, PaddedData):
        return [field[row] for row in rows]
    if field.data.dim() < 2:
        return PaddedData(field.data[rows], field.lengths[rows])
    counts = counts_of(field)[rows]
    size = int(counts.max())
    return PaddedData(field.data[rows, :size], (counts.double() / max(size, 1)).to(field.lengths))

"""A run's place in its data across a restart, and the settings that decide if it still holds."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from speechbrain import Brain
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint, Checkpointer
from torch.optim import Optimizer
from torch.utils.data import Subset

from robust_sb.core.filtering import manifest_entries
from robust_sb.core.ranks import world_size
from robust_sb.corpus.entries import LENGTH_COLUMNS
from robust_sb.corpus.loaders import innermost, is_loader, samplers, set_epoch
from robust_sb.running.script import say

logger = logging.getLogger(__name__)

_WITH_POSITION = (SaveableDataLoader, LoopedLoader)
_HPARAMS = ("seed", "sample_rate", "text_key", "token_type", "output_neurons")
_OF_SAMPLERS = ("batch_size", "drop_last", "shuffle", "seed")
_MANIFEST = "the training manifest's "
_IDS = _MANIFEST + "IDs or their order"
_PATH = re.compile(r"(/|[A-Za-z]:\\|\.\.?/).*|.*[/\\].*\.\w{1,5}")


def unsaved_parts(loader: Any, recoverables: Mapping[str, Any]) -> dict[str, Any]:
    """The loader and its sampler, by their names in a checkpoint, unless the recipe saves them."""
    parts = {"dataloader-TRAIN": loader} if isinstance(loader, _WITH_POSITION) else {}
    for sampler in samplers(loader):
        if checkpoints.get_default_hook(sampler, checkpoints.DEFAULT_SAVE_HOOKS):
            parts.setdefault("sampler-TRAIN", sampler)
    saved = {id(part) for part in recoverables.values()}
    return {n: part for n, part in parts.items() if n not in recoverables and id(part) not in saved}


def save_from_now_on(
    checkpointer: Checkpointer, parts: Mapping[str, Any], checkpoint: Checkpoint, end_of_epoch: bool
) -> None:
    """Make ``parts`` recoverables once the recipe has recovered, and load those that it saved."""
    for name, part in parts.items():
        checkpointer.add_recoverable(name, part, _load_nothing, optional_load=True)
        if checkpoint is not None and name in checkpoint.paramfiles:
            load = checkpoints.get_default_hook(part, checkpoints.DEFAULT_LOAD_HOOKS)
            load(part, checkpoint.paramfiles[name], end_of_epoch)


def is_same_epoch(
    checkpoint: Checkpoint, saved: Mapping[str, Any] | None, now: Mapping[str, Any]
) -> bool:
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


def warn_if_no_position(
    checkpoint: Checkpoint, loader: Any, recoverables: Mapping[str, Any]
) -> None:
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
    forget_position(loader)


def forget_position(loader: Any) -> None:
    """Drop a recovered position, which would skip batches of the next pass."""
    if isinstance(loader, LoopedLoader):
        loader.step = 0
    if isinstance(inner := innermost(loader), SaveableDataLoader):
        inner._speechbrain_recovery_skip_to = None


def restore_batch_count(loader: Any, file: Path) -> None:
    """Have a loader that skipped its pass save the number of batches that it saved to ``file``."""
    if isinstance(loader, SaveableDataLoader) and (count := file.read_text("utf-8")).isdigit():
        loader._speechbrain_iterator = SimpleNamespace(_num_yielded=int(count))


def restore_position(looped: Any, sets_epoch: bool) -> None:
    """Resume a ``LoopedLoader`` in mid-pass. Stock restores its counts, but not its position."""
    if not isinstance(looped, LoopedLoader) or looped.iterator is not None:
        return
    inner = looped.loader
    if isinstance(inner, SaveableDataLoader) and (done := looped.total_steps % len(inner)):
        if sets_epoch:
            set_epoch(inner, (looped.total_steps - done) // looped.epoch_length + 1)
        inner._speechbrain_recovery_skip_to = done
        looped.iterator = iter(inner)


def _load_nothing(part: object, path: Any, end_of_epoch: bool) -> None:
    """A load hook that does nothing, so that no sampler refuses a later load of the weights."""


def data_settings(data: Any, hparams: Any) -> dict[str, Any]:
    """The settings and manifest digests that define an epoch's data, by name."""
    settings = {key: getattr(hparams, key, None) for key in _HPARAMS}
    dataset = getattr(innermost(data), "dataset", None) if is_loader(data) else data
    return _plain(settings | _manifest_digests(dataset))


def optimizer_settings(recoverables: Mapping[str, Any]) -> dict[str, Any]:
    """The classes and arguments with which the optimisers were built."""
    settings: dict[str, Any] = {}
    for name, part in recoverables.items():
        if isinstance(part, Optimizer):
            built = {"class": type(part).__name__, **part.defaults}
            settings |= {f"the {name}'s {key}": value for key, value in built.items()}
    return _plain(settings)


def batch_settings(loader: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    """What decides which utterances each batch holds, given the ``data_settings``."""
    deciding = {_IDS, *(_column(name) for name in LENGTH_COLUMNS)}
    settings = {name: value for name, value in data.items() if name in deciding}
    settings["the number of processes"] = world_size()
    chain = {type(sampler).__name__: sampler for sampler in samplers(loader)}
    settings["the sampler"] = " of ".join(chain)
    for name, sampler in chain.items():
        settings |= {f"{name}'s {key}": getattr(sampler, key, None) for key in _OF_SAMPLERS}
    if isinstance(loader, LoopedLoader):
        settings["looped_nominal_epoch"] = getattr(loader, "epoch_length", None)
    with suppress(TypeError, NotImplementedError):  # A stream has no length.
        settings["the number of batches"] = len(innermost(loader))
    return _plain(settings)


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that both have, with different values."""
    return [
        f"{name} changed"
        if name.startswith(_MANIFEST)
        else f"{name} was {saved[name]} and is {new}"
        for name, new in now.items()
        if saved.get(name, new) != new
    ]


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in settings.items() if type(v) in (bool, int, float, str)}


def _column(name: str) -> str:
    return f"{_MANIFEST}column {name!r}"


def _manifest_digests(dataset: Any) -> dict[str, str]:
    source = dataset
    while isinstance(source, Subset):
        source = source.dataset
    # Entries that are not in a dict may decode their audio when they are read.
    if not (hasattr(source, "data_ids") and isinstance(getattr(source, "data", None), dict)):
        return {}
    ids, records = manifest_entries(dataset)
    digests = {_IDS: _digest([str(name) for name in ids])}
    for column in dict.fromkeys(column for record in records for column in record):
        values = [record.get(column) for record in records]
        digests[_column(column)] = _digest(values)
    return digests


def _digest(values: list[Any]) -> str:
    text = json.dumps(_without_folders(values), default=lambda value: type(value).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_folders(value: object) -> Any:
    """Cut paths to their last part, since clusters put the corpus in a new place for each job."""
    if isinstance(value, str):
        return re.split(r"[/\\]", value)[-1] if _is_path(value) else value
    if isinstance(value, dict):
        return [[str(key), _without_folders(part)] for key, part in value.items()]
    return [_without_folders(part) for part in value] if isinstance(value, list) else value


def _is_path(text: str) -> bool:
    return ("/" in text or "\\" in text) and _PATH.fullmatch(text) is not None

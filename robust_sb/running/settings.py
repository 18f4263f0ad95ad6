"""What an epoch depends on, so that a resume can tell whether it goes on with the same one."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader
from torch.optim import Optimizer
from torch.utils.data import Subset

from robust_sb.core.ranks import world_size
from robust_sb.corpus.declared import manifest_entries
from robust_sb.corpus.entries import LENGTH_COLUMNS
from robust_sb.corpus.loaders import innermost, is_loader, samplers

_HPARAMS = ("seed", "sample_rate", "text_key", "token_type", "output_neurons")
_OF_SAMPLERS = ("batch_size", "drop_last", "shuffle", "seed")
_MANIFEST = "the training manifest's "
_IDS = _MANIFEST + "IDs or their order"
_PATH = re.compile(r"(/|[A-Za-z]:\\|\.\.?/).*|.*[/\\].*\.\w{1,5}")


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


def _without_folders(value: Any) -> Any:
    """Cut paths to their last part, since clusters put the corpus in a new place for each job."""
    if isinstance(value, str):
        return re.split(r"[/\\]", value)[-1] if _is_path(value) else value
    if isinstance(value, dict):
        return [[str(key), _without_folders(part)] for key, part in value.items()]
    return [_without_folders(part) for part in value] if isinstance(value, list) else value


def _is_path(text: str) -> bool:
    return ("/" in text or "\\" in text) and _PATH.fullmatch(text) is not None

"""What a place within an epoch depends on, so that a resume can tell if it is still that place."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader
from torch.utils.data import Subset

from robust_sb.core.ranks import world_size
from robust_sb.corpus.declared import manifest_entries
from robust_sb.corpus.loaders import innermost, samplers

_HPARAMS = ("sample_rate", "text_key")
_OF_SAMPLERS = ("batch_size", "drop_last", "shuffle", "seed")
_MANIFEST = "the training manifest's "
_PATH = re.compile(r"(/|[A-Za-z]:\\|\.\.?/).*|.*[/\\].*\.\w{1,5}")


def epoch_settings(loader: Any, hparams: Any) -> dict[str, Any]:
    """The settings and data that decide what each of an epoch's batches holds, by name."""
    settings = {key: getattr(hparams, key, None) for key in _HPARAMS}
    settings["the number of processes"] = world_size()
    chain = {type(sampler).__name__: sampler for sampler in samplers(loader)}
    settings["the sampler"] = " of ".join(chain)
    for name, sampler in chain.items():
        settings |= {f"{name}'s {key}": getattr(sampler, key, None) for key in _OF_SAMPLERS}
    if isinstance(loader, LoopedLoader):
        settings["looped_nominal_epoch"] = loader.epoch_length
    loader = innermost(loader)
    with suppress(TypeError):  # A stream has no length.
        settings["the number of batches"] = len(loader)
    settings |= _manifest_digests(getattr(loader, "dataset", None))
    return {
        name: value for name, value in settings.items() if type(value) in (bool, int, float, str)
    }


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that both have, with different values."""
    return [
        f"{name} changed"
        if name.startswith(_MANIFEST)
        else f"{name} was {saved[name]} and is {new}"
        for name, new in now.items()
        if saved.get(name, new) != new
    ]


def _manifest_digests(dataset: Any) -> dict[str, str]:
    source = dataset
    while isinstance(source, Subset):
        source = source.dataset
    # Entries that are not in a dict may decode their audio when they are read.
    if not (hasattr(source, "data_ids") and isinstance(source.data, dict)):
        return {}
    ids, records = manifest_entries(dataset)
    digests = {_MANIFEST + "IDs or their order": _digest([str(name) for name in ids])}
    for column in dict.fromkeys(column for record in records for column in record):
        values = [record.get(column) for record in records]
        digests[f"{_MANIFEST}column {column!r}"] = _digest(values)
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

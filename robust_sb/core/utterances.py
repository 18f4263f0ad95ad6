"""The IDs of the batch that a Brain is working on, so that a layer can name an utterance."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_IDS: ContextVar[Any] = ContextVar("utterances", default=None)


@contextmanager
def working_on(batch: Any) -> Iterator[None]:
    """Within this, ``name_of`` knows the ``id`` field of ``batch``."""
    ids = batch.get("id") if isinstance(batch, dict) else getattr(batch, "id", None)
    before = _IDS.get()
    _IDS.set(ids if isinstance(ids, list | tuple) else before)
    try:
        yield
    finally:
        _IDS.set(before)


def name_of(row: int, rows: int) -> str | None:
    """The ID of one of a tensor's ``rows``. Augmenters append whole copies of a batch."""
    ids = _IDS.get()
    return str(ids[row % len(ids)]) if ids and rows % len(ids) == 0 else None

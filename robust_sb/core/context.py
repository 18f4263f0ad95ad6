"""What a thread is doing: whether it is in a trial that logs nothing, and on which utterances."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_IS_MUTED = ContextVar("is muted", default=False)
_IS_EXTENDING = ContextVar("is extending", default=False)
_IDS: ContextVar[Any] = ContextVar("utterances", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Within this, ``variable`` has ``value``."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def patched(owner: Any, **values: Any) -> Iterator[None]:
    """Within this, a class, module or object has these attributes. No ``__setattr__`` is asked."""
    state, is_class = vars(owner), isinstance(owner, type)
    before = {name: state[name] for name in values if name in state}
    put = partial(setattr, owner) if is_class else state.__setitem__
    for name, value in values.items():
        put(name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                put(name, before[name])
            elif name in state:
                delattr(owner, name) if is_class else state.pop(name)


def extending() -> AbstractContextManager[bool]:
    """Within this, the caller extends input that is too short, and no module inside it does."""
    return setting(_IS_EXTENDING, True)


def is_extending() -> bool:
    return _IS_EXTENDING.get()


def is_muted() -> bool:
    return _IS_MUTED.get()


@contextmanager
def muted() -> Iterator[None]:
    """Within this, warnings and this thread's log records are dropped. Other threads log on."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno > logging.ERROR or not is_muted()

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {logging.lastResort, *(h for each in loggers for h in getattr(each, "handlers", ()))}
    with setting(_IS_MUTED, True), warnings.catch_warnings(), ExitStack() as stack:
        for handler in filter(None, handlers):
            handler.addFilter(is_kept)
            stack.callback(handler.removeFilter, is_kept)
        warnings.simplefilter("ignore")
        yield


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

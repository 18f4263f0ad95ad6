"""Keep a trial out of the log, since the real run will say the same."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_IS_MUTED = ContextVar("is muted", default=False)


def is_muted() -> bool:
    """Whether this thread is within ``muted``."""
    return _IS_MUTED.get()


@contextmanager
def muted() -> Iterator[None]:
    """Within this, warnings and this thread's log records are dropped. Other threads log on."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno > logging.ERROR or not is_muted()

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {logging.lastResort, *(h for each in loggers for h in getattr(each, "handlers", ()))}
    with ExitStack() as stack:
        stack.callback(_IS_MUTED.reset, _IS_MUTED.set(True))
        for handler in filter(None, handlers):
            handler.addFilter(is_kept)
            stack.callback(handler.removeFilter, is_kept)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield

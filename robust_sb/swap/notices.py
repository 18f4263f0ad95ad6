"""What a running model says about itself: each thing once, with the module's path."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from robust_sb.compat.torch_internals import constant_under_compile
from robust_sb.core.lengths import is_capturing

logger = logging.getLogger(__name__)

_LENGTHS_ARE_MOOT = ContextVar("lengths are moot", default=False)
_SAID_WHILE_COMPILING: set[tuple[str, str]] = set()


class Notices:
    """What one model has said, and the labels of its modules that will run row by row."""

    def __init__(self, said: set[str] | None = None) -> None:
        self.said = set() if said is None else said
        self.by_row: list[str] = []
        self.token = uuid.uuid4().hex


class Site:
    """A module's place in its model. It is ``exact`` if it was converted with ``length_aware``."""

    def __init__(self, path: str, notices: Notices, exact: bool) -> None:
        self.path = path
        self.notices = notices
        self.exact = exact

    def child(self, name: str) -> "Site":
        """The site of the child called ``name``."""
        return Site(f"{self.path}.{name}" if self.path else name, self.notices, self.exact)

    def label(self, module: object) -> str:
        """The path and the class, for a message."""
        name = type(module).__name__
        return f"{self.path} ({name})" if self.path else name

    def say(self, topic: str, message: str) -> None:
        """Log a warning, unless the same model has already spoken on ``topic``."""
        if torch.compiler.is_compiling():
            _say_while_compiling(self.notices.token, topic, message)
        elif topic not in self.notices.said:
            self.notices.said.add(topic)
            logger.warning("%s", message)

    def say_by_row(self, module: object) -> None:
        """Name ``module``, and with it all others of this model that will run row by row."""
        said, label = self.notices.said, self.label(module)
        if label not in said:
            labels = [n for n in dict.fromkeys([*self.notices.by_row, label]) if n not in said]
            self.say(
                label,
                f"To be exact, these run row by row on a padded batch: {', '.join(labels)}. To "
                "keep one batched, give its forward a `lengths` argument and mask the padding.",
            )
            said.update(labels)

    def say_batch_statistics(self, module: object) -> None:
        """Say that ``module`` can neither run row by row nor hand lengths to its batch norm."""
        self.say(
            "batch statistics",
            f"{self.label(module)} takes statistics from the whole batch, padding included: with a "
            "batch norm inside, it cannot run row by row. Put it in eval mode, or list its layers "
            "in a Sequential, where a batch norm gets the lengths.",
        )

    def say_shared_statistics(self, module: object) -> None:
        """Say that ``module`` makes each row depend on the others even in eval mode."""
        self.say(
            "shared statistics",
            f"{self.label(module)} takes statistics from the whole batch even in eval mode, so a "
            "row's result depends on its batch mates. Use running, global or sentence statistics.",
        )

    def say_captured(self, module: object) -> None:
        """Say that ``module`` cannot run row by row in a graph."""
        self.say(
            "captured",
            f"{self.label(module)} cannot run row by row under export, compile or script, so it "
            "stays batched and may read the padding. Run it eagerly, or give its forward a "
            "`lengths` argument and mask the padding.",
        )

    def say_no_lengths(self, module: object, x: torch.Tensor, lost_at: str | None = None) -> None:
        """Say that ``module`` has to take the padding of ``x``, if there is any, for speech."""
        if is_capturing() or x.dim() < 2 or len(x) < 2 or _LENGTHS_ARE_MOOT.get():
            return
        cause = f", which were lost at {lost_at}" if lost_at else ""
        self.say(
            "no lengths",
            f"{self.label(module)} is length-aware but got {len(x)} rows and no lengths{cause}, so "
            "it takes any padding for speech. Pass the lengths, or put them on the input with "
            "robust_sb.carry(x, lengths).",
        )


@contextmanager
def lengths_are_moot() -> Iterator[None]:
    """Within this, modules get input that has no padding or whose result is thrown away."""
    token = _LENGTHS_ARE_MOOT.set(True)
    try:
        yield
    finally:
        _LENGTHS_ARE_MOOT.reset(token)


@constant_under_compile  # It then runs while the graph is traced, and breaks no graph.
def _say_while_compiling(token: str, topic: str, message: str) -> None:
    if (token, topic) not in _SAID_WHILE_COMPILING:
        _SAID_WHILE_COMPILING.add((token, topic))
        logger.warning("%s", message)

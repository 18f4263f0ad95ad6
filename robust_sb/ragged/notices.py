"""A running model's warnings: each is given once, with the place and a remedy."""

import logging
import os
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from robust_sb.compat.torch_internals import constant_under_compile, is_in_backward, is_intercepted
from robust_sb.core.context import is_muted, setting
from robust_sb.core.lengths import is_capturing

logger = logging.getLogger(__name__)

_SUPPRESSED = ContextVar("length warnings suppressed", default=False)
_SAID_WHILE_COMPILING: set[tuple[str, str]] = set()
_INNER_FOLDERS = tuple(f"{Path(f).parent}{os.sep}" for f in (torch.__file__, Path(__file__).parent))
_MOVE_IT = (
    "Move this code into the forward of a converted module, which can run row by row. If it "
    "handles the padding by itself, put the new lengths on its result with robust_sb.carry."
)
_CONVERT_IT = "Convert the module that runs this with robust_sb.convert, so it can run row by row."


class InexactError(RuntimeError):
    """Under ``strict``, a row may not get what it gets alone. The message names the place."""


class Notices:
    """The warnings that one model has given. If ``strict``, an inexact result raises instead."""

    strict = False

    def __init__(self, said: set[str] | None = None, strict: bool = False) -> None:
        self.said = set() if said is None else said
        self.strict = strict
        self.token = uuid.uuid4().hex

    def warn(self, topic: str, message: str) -> bool:
        """Log a warning and return True, unless this model has already spoken on ``topic``."""
        if torch.compiler.is_compiling():
            _warn_while_compiling(self.token, topic, message)
        elif topic not in self.said and not is_muted():
            self.said.add(topic)
            logger.warning("%s", message)
            return True
        return False

    def warn_inexact(self, topic: str, message: str) -> bool:
        """``warn`` that a row may differ from itself alone."""
        if self.strict and (torch.compiler.is_compiling() or not is_muted()):
            raise InexactError(message)
        return self.warn(topic, message)


UNOWNED = Notices()  # For tensors that have been through no model yet.


class LostLengths(NamedTuple):
    """Where a tensor's lengths were lost, and whether that has just been said."""

    place: str
    message: str
    was_said: bool


class Doubt(NamedTuple):
    """A line, what happens there, and what would keep the code batched if we know."""

    place: str
    advice: str = ""


class Scope:
    """Where ragged tensors are: in a recipe's own code, or inside an audited call."""

    # An operator has strided, padded, cut or picked along time. On plain tensors, that may read
    # the padding in some batches and not in others.
    may_read_padding = False
    crop: str | None = (
        None  # The line at which one has cut the frames at a part of the padded size.
    )
    has_one_frame = False  # One has taken the deviation of a single frame.
    is_trial = False  # This is an audit's own run, in which reading the padding must show.
    is_from_carry = False  # By `carry`. Lengths that we put on are not stored with a tensor.
    doubts: dict[str, Doubt] | None = None  # In an audited call, what may be inexact, by the line.
    last_hint: Doubt | None = None  # Where the rows' own sizes or frames were last left behind.
    _is_open = False

    def __init__(self, notices: Notices, lengths: list[float] | None = None) -> None:
        self.notices, self.lengths = notices, lengths  # The relative lengths of the batch.
        self.short_rows: set[int] = set()  # Those that an operator has found too short.

    def under(self, notices: Notices) -> "Scope":
        """A new scope for the same batch, in a model that has these ``notices``."""
        scope = Scope(notices, self.lengths)
        scope.is_from_carry = self.is_from_carry
        return scope

    @contextmanager
    def audited(self, notices: Notices) -> Iterator["Scope"]:
        """The scope of a call from this one, which an audit answers for."""
        inner = self.under(notices)
        inner.doubts, inner._is_open = {}, True
        try:
            yield inner
        finally:
            inner._is_open = False

    @property
    def is_audited(self) -> bool:
        """A module may keep a tensor past its call. Only a checkpoint then runs that call again."""
        return self._is_open or (self.doubts is not None and is_in_backward())

    def hint(self, reason: str, advice: str) -> None:
        """Note a step that is harmless as a rule, in case an audit needs a cause."""
        if self.is_trial:
            self.last_hint = Doubt(f"{line_of(users_frame())}, where {reason}", advice)

    def doubt(self, reason: str, advice: str = "") -> None:
        """The result may not be each row's own. An audit will tell, or else the user is told."""
        self._report(reason, "so a row may get another result than it gets alone.", advice)

    def lose(self, reason: str) -> LostLengths:
        """``doubt``, for a result whose lengths are no longer known."""
        return self._report(reason, "so it runs on the padded batch and the lengths are lost.", "")

    def _report(self, reason: str, effect: str, advice: str) -> LostLengths:
        line = line_of(frame := users_frame())
        place = f"{line}, where {reason}"
        if self.is_audited and self.doubts is not None:
            self.doubts.setdefault(line, Doubt(place, advice))
            return LostLengths(place, f"At {place}, {effect}", False)
        message = " ".join(filter(None, (f"At {place}, {effect}", advice, _remedy(frame))))
        return LostLengths(place, message, self.notices.warn_inexact(line, message))


def is_inner(frame: FrameType) -> bool:
    """Whether ``frame`` runs torch's code or ours."""
    return frame.f_code.co_filename.startswith(_INNER_FOLDERS)


def users_frame() -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and is_inner(frame):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _remedy(frame: FrameType) -> str:
    """What to do about inexact code in ``frame``. Nobody can move an installed library's."""
    for outer, _ in traceback.walk_stack(frame):
        module = outer.f_locals.get("self") if outer.f_code.co_name == "forward" else None
        if isinstance(module, torch.nn.Module):
            return "" if is_intercepted(module) or hasattr(module, "_site") else _CONVERT_IT
    return "" if "-packages" in frame.f_code.co_filename else _MOVE_IT


class Site:
    """A module's place in its model. It is ``exact`` if it was converted with ``length_aware``."""

    def __init__(self, path: str, notices: Notices, exact: bool) -> None:
        self.path = path
        self.notices = notices
        self.exact = exact

    def child(self, name: str) -> "Site":
        return Site(f"{self.path}.{name}" if self.path else name, self.notices, self.exact)

    def label(self, module: object) -> str:
        """The path and the class, for a message."""
        name = type(module).__name__
        return f"{self.path} ({name})" if self.path else name

    def warn(self, topic: str, message: str) -> None:
        """Log a warning, unless the same model has already spoken on ``topic``."""
        self.notices.warn(topic, message)

    def warn_inexact(self, module: object, topic: str, message: str) -> None:
        """Say that a row may differ from itself alone in ``module``, with which it begins."""
        label = self.label(module)
        self.notices.warn_inexact(f"{label}: {topic}", f"{label} {message}")

    def warn_shared_statistics(self, module: object) -> None:
        """Say that ``module`` makes each row depend on the others even in eval mode."""
        self.warn_inexact(
            module,
            "shared statistics",
            "takes statistics from the whole batch even in eval mode, so a row's result depends on "
            "its batch mates. Use running, global or sentence statistics.",
        )

    def warn_captured(self, module: object) -> None:
        """Say that ``module`` gets no lengths in a graph."""
        self.warn_inexact(
            module,
            "captured",
            "is traced by export, compile or script, where a tensor carries no lengths, so it may "
            "read the padding. Run it eagerly, or mask the padding in its forward.",
        )

    def warn_no_lengths(self, module: object, x: torch.Tensor) -> None:
        """Say that ``module`` has to take the padding of ``x``, if there is any, for speech."""
        if is_capturing() or x.dim() < 2 or len(x) < 2 or are_length_warnings_off():
            return
        self.notices.warn_inexact(
            "no lengths",
            f"{self.label(module)} is length-aware but got {len(x)} rows and no lengths, so it "
            "takes any padding for speech. Pass the lengths, or put them on the input with "
            "robust_sb.carry(x, lengths).",
        )

    def warn_lost(self, scope: Scope, loss: LostLengths) -> None:
        """Warn that this model's input has lost its lengths, unless that has just been said."""
        if scope.is_audited or are_length_warnings_off():
            return
        line = loss.place.partition(", where ")[0]
        if loss.was_said and not self.notices.strict:
            self.notices.said.add(line)
        else:
            self.notices.warn_inexact(line, loss.message)


def are_length_warnings_off() -> bool:
    return _SUPPRESSED.get()


def suppress_length_warnings() -> AbstractContextManager[bool]:
    """Within this, modules get input that has no padding or whose result is thrown away."""
    return setting(_SUPPRESSED, True)


@constant_under_compile  # It then runs while the graph is traced, and breaks no graph.
def _warn_while_compiling(token: str, topic: str, message: str) -> None:
    if (token, topic) not in _SAID_WHILE_COMPILING:
        _SAID_WHILE_COMPILING.add((token, topic))
        logger.warning("%s", message)

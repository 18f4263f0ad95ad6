"""The audit of a Brain's ``compute_forward``, which covers the code between its modules.

If a row differs from itself alone, validation and test go one utterance at a time from then on, so
that no reported score depends on the batch. So they do once the model has warned of any other place
where it is not exact, such as a loss, and where random draws leave nothing to compare.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.nn import Module

from robust_sb.core.journal import Journal
from robust_sb.core.ranks import alone
from robust_sb.ragged.arguments import Arguments
from robust_sb.ragged.audit import Audit
from robust_sb.ragged.comparison import Parting
from robust_sb.ragged.joining import Clues, joined
from robust_sb.ragged.notices import Notices
from robust_sb.ragged.statistics import statistics_frozen
from robust_sb.ragged.tensor import plain
from robust_sb.ragged.watch import Watch, watch_of
from robust_sb.swap.plan import hparams_of, walk

_STOPS_AFTER_FORWARD = ContextVar("stops after compute_forward", default=False)
_IS_IN_A_STEP = ContextVar("is in a step", default=False)


class _Forwarded(BaseException):
    """Ends a step with the output of ``compute_forward``, before any metric has seen it."""


def forward(
    brain: Any, notices: Notices, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call ``compute_forward``. A script's own validation loop gets the audit here."""
    if _STOPS_AFTER_FORWARD.get():
        raise _Forwarded(method(*args, **kwargs))
    if _IS_IN_A_STEP.get() or brain.modules.training:
        return method(*args, **kwargs)
    with _step(brain):
        _audit_if_due(brain, notices, method, args, kwargs)
        return _saying_if_unaudited(brain, notices, partial(method, *args, **kwargs))


def evaluate(
    brain: Any, notices: Notices, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call ``evaluate_batch`` on the batch, or on each of its rows."""
    if is_rehearsed():
        return method(*args, **kwargs)
    with _step(brain):
        arguments = _audit_if_due(brain, notices, partial(up_to_forward, method), args, kwargs)
        watch = watch_of(brain)
        is_inexact = watch.cause or watch.obstacle or notices.inexact
        if arguments is None and is_inexact:  # Rows of one length may depend on each other too.
            arguments = Arguments.of_a_brain(args, kwargs, must_be_padded=False)
        if arguments is None or not is_inexact:
            return _saying_if_unaudited(brain, notices, partial(method, *args, **kwargs))
        if not watch.cause:
            notices.say(
                "by utterance",
                f"Validation and test run one utterance at a time, so that their scores do not "
                f"depend on the batch. The cause is {watch.obstacle or notices.inexact}.",
            )
        choice, losses = watch.choices.get(arguments.ways) or next(arguments.choices()), []
        for row in range(len(arguments)):
            args, kwargs = arguments.row(row, choice)
            with alone() if row else nullcontext():  # Each process makes one step's collectives.
                losses.append(method(*args, **kwargs))
        loss = plain(joined(losses, arguments.layout, Clues()))
        return _saying_if_unaudited(brain, notices, lambda: loss)


@contextmanager
def _step(brain: Any) -> Iterator[None]:
    """A validation step, with statistics frozen. Stock lets a normaliser in ``hparams`` learn."""
    held = [part for part in hparams_of(brain).values() if isinstance(part, Module)]
    token = _IS_IN_A_STEP.set(True)
    try:
        with statistics_frozen([brain.modules, *held]):
            yield
    finally:
        _IS_IN_A_STEP.reset(token)


def up_to_forward(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What ``compute_forward`` returns within ``step``, whatever arguments the recipe gives it."""
    token = _STOPS_AFTER_FORWARD.set(True)
    try:
        with Journal(keeps_new_files=False).recording():
            step(*args, **kwargs)
    except _Forwarded as stop:
        return stop.args[0]
    finally:
        _STOPS_AFTER_FORWARD.reset(token)
    raise RuntimeError("evaluate_batch does not call compute_forward")


def is_rehearsed() -> bool:
    """Whether this is within ``up_to_forward``."""
    return _STOPS_AFTER_FORWARD.get()


def place_of(parting: Parting, brain: Any) -> str:
    """The place where a Brain's row first differs from itself alone, for a message."""

    def label(module: Module) -> str:
        path = next((path for path, part in walk(brain) if part is module), "")
        return f"{path} ({type(module).__name__})".strip()

    where = "compute_forward" if parting.module is None else label(parting.module)
    if parting.before is not None:
        return f"in {where}, before {label(parting.before)}"
    return f"in {where}" + ", after its last module" * (parting.module is None)


def _noting(watch: Watch, notices: Notices, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function``, and note any warning on ``watch``, since a trial undoes ``notices``."""
    output = function(*args, **kwargs)
    watch.obstacle = watch.obstacle or notices.inexact
    return output


def _audit_if_due(
    brain: Any, notices: Notices, function: Callable[..., Any], args: Any, kwargs: Any
) -> Arguments | None:
    arguments, watch = Arguments.of_a_brain(args, kwargs), watch_of(brain)
    if arguments is None:
        return None
    if watch.cause is None and watch.is_due(arguments.counts):
        audit = Audit(partial(_noting, watch, notices, function), brain, arguments, of_module=False)
        finding = audit.run(watch.rows_to_try)
        watch.choices[arguments.ways] = finding.choice
        problem = "it draws at random even in eval mode" if finding.is_random else finding.obstacle
        if finding.gap is None:
            problem = problem or "it returns no tensor with a row for each utterance"
        watch.unaudited = problem
        if finding.is_random:
            watch.obstacle = watch.obstacle or "that no audit can check code that draws at random"
        elif finding.row is not None:
            place = "somewhere"
            with suppress(Exception):
                place = place_of(audit.parting(), brain)
            watch.cause = f"{finding.by_how_much}. They first part {place}"
    name = f"{type(brain).__name__}.compute_forward"
    if watch.cause:
        notices.say_inexact(
            name,
            f"In {name}, a row of a batch differs from itself alone {watch.cause}. Validation and "
            "test run one utterance at a time, so their scores are right, but training reads the "
            "padding there. Move that code into a module, which can run row by row.",
        )
    return arguments


def _saying_if_unaudited(brain: Any, notices: Notices, call: Callable[[], Any]) -> Any:
    """Make the call, then warn if its audit failed. If the call raises, that is warning enough."""
    watch, name = watch_of(brain), f"{type(brain).__name__}.compute_forward"
    problem, watch.unaudited = watch.unaudited, None
    result = call()
    if problem and not watch.cause:
        notices.say(f"{name}: unaudited", f"{name} cannot be audited: {problem}.")
    return result

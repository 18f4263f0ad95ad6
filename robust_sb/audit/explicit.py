"""Put the lengths that a caller passes onto the tensors that they belong to."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import product
from typing import Any

import torch

from robust_sb.audit.arguments import Arguments
from robust_sb.audit.trial import Mode, UncopyableError, must_propagate, trial
from robust_sb.audit.verdict import record_of
from robust_sb.core.context import setting
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import on_device, on_host, to_lengths
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import UNOWNED, Scope, Site, are_length_warnings_off
from robust_sb.ragged.relative import are_own, layout_for, mark_lengths
from robust_sb.ragged.tensor import layout_of, mark_input, plain
from robust_sb.swap.given import Call, Function, Given, given_in

_IS_IGNORING = ContextVar("ignores given lengths", default=False)
_TRIES = 4  # After this many batches in which no row runs alone, the values are no lengths.


def ignoring_given_lengths() -> AbstractContextManager[bool]:
    """Within this, a module runs as on stock, so its children get no ragged tensors either."""
    return setting(_IS_IGNORING, True)


def with_given_lengths(
    module: object, site: Site, function: Function, names: tuple[str, ...], call: Call
) -> Call:
    """``call``, in which explicit lengths have taken the place of any that a tensor carried."""
    for given in given_in(names, call):
        x, layout = plain(given.owner), layout_of(given.owner)
        if layout is None and _IS_IGNORING.get():
            continue
        readings = list(given.readings())
        if layout is None and are_length_warnings_off() and len(set(readings[0].tolist())) == 1:
            continue  # The outer call has no padding, so this is the model's own, as it is alone.
        scope = layout.scope if layout else Scope(site.notices)
        if layout and not layout.loss and given.is_relative and are_own(given.lengths, layout):
            frames = layout.frames(x)
        elif carried := layout and layout.frames(x):
            axes = carried.dim, carried.batch_dim
            frames = next((each for each in readings if (each.dim, each.batch_dim) == axes), None)
            if frames and frames.tolist() != carried.tolist():
                call = _marked(names, call, given, Layout.of(x, frames, scope, layout.rows), frames)  # type: ignore[union-attr]
                continue
            frames = frames and carried
        elif layout and layout.times:
            continue
        else:
            frames = _reading_that_runs(module, function, names, call, given, readings)
            layout = layout_for(x, frames, scope) if frames else None
        if layout and frames:
            call = _marked(names, call, given, layout, frames)
    return call


def _marked(
    names: tuple[str, ...], call: Call, given: Given, layout: Layout, frames: Frames
) -> Call:
    """The arguments with a ragged tensor in them. Relative lengths are marked as its own."""
    x = mark_input(given.owner, layout)
    lengths = None
    if given.is_relative and layout.times and on_host(plain(given.lengths)).max() <= 1 + 1e-6:
        exact = to_lengths(frames.counts, plain(x).size(frames.dim))
        lengths = mark_lengths(
            on_device(exact.to(given.lengths.dtype), given.lengths.device), layout
        )

    def new(name: str | None, value: object) -> Any:
        if name == given.name and lengths is not None and value is given.lengths:
            return lengths
        return x if value is given.owner else value

    args = (new(names[i] if i < len(names) else None, value) for i, value in enumerate(call[0]))
    return tuple(args), {name: new(name, value) for name, value in call[1].items()}


def _reading_that_runs(
    module: object,
    function: Function,
    names: tuple[str, ...],
    call: Call,
    given: Given,
    readings: Any,
) -> Frames | None:
    """Find the time axis as the one along which a row can be cut and still run. It is cached."""
    x = plain(given.owner)
    if readings[0].are_all(x.size(readings[0].dim)):
        return readings[0]
    tried = record_of(module).time_axes.setdefault((names, given.name, x.dim()), [])
    if not any(tried) and len(tried) < _TRIES:
        found = next((each for each in readings if _runs(function, names, call, given, each)), None)
        tried.append(found and (found.dim, found.batch_dim))
    return next((each for each in readings if (each.dim, each.batch_dim) in tried), None)


@torch.no_grad()
def _runs(
    function: Function, names: tuple[str, ...], call: Call, given: Given, frames: Frames
) -> bool:
    x = plain(given.owner)
    padded = [(n, row) for row, n in enumerate(frames.tolist()) if n < x.size(frames.dim)]
    if not padded:
        return False
    layout = Layout.of(x, frames, Scope(UNOWNED))
    arguments = Arguments(*_marked(names, call, given, layout, frames), layout)
    # The row may be too short to run. It is then extended, but not to the padded size.
    for size, choice in product((0, x.size(frames.dim) - 1), arguments.choices()):
        try:
            with trial(function, arguments.row(max(padded)[1], choice, size), Mode.EVAL) as clone:
                clone.call()
        except Exception as error:
            if must_propagate(error):
                raise
            if not isinstance(error, UncopyableError):  # The ladder will say so.
                continue
        return True
    return False

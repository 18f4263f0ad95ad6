"""The runs of one call that an audit compares. Each is made once, on a copy of its own."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.audit.arguments import Arguments, Slicings
from robust_sb.audit.explicit import ignoring_given_lengths
from robust_sb.audit.trial import Mode, must_propagate, trial
from robust_sb.core.snapshot import is_same_state, random_state
from robust_sb.ragged.notices import Notices, Scope
from robust_sb.ragged.tensor import plain
from robust_sb.swap.given import Call


class Run(NamedTuple):
    """What a call returned or raised, and what else it did."""

    output: Any = None
    error: Exception | None = None
    state: Mapping[Any, Tensor] = {}  # The tensors that it left on the module: ``Copy.changes``.
    updates: bool = False  # Whether it changed a buffer or a frozen weight.
    draws: bool = False  # Whether it may have drawn at random.
    scope: Scope | None = None  # What its operators reported, if it had ragged tensors.


class Runs:
    """``function`` on the batch and on its rows. Without ``junk``, the padding is zeros."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self.function, self.arguments = function, arguments
        self._made: dict[Any, Run] = {}

    def plain(self, mode: Mode, junk: bool = False, times: int = 1) -> Run:
        """The batch as on stock. Of several calls on one copy, this is the last."""
        call = partial(self.arguments.batch, junk=junk)
        return self._once(("plain", junk, times), mode, lambda: plain(call()), times=times)

    def among(self, mode: Mode, row: int) -> Run:
        """The batch as on stock, with junk in place of every row but this."""
        call = partial(self.arguments.batch, junk=False, only_row=row)
        return self._once(("among others", row), mode, lambda: plain(call()))

    def uncut(self, mode: Mode, row: int, choice: Slicings) -> Run:
        """One row as on stock, with its padding."""
        call = partial(self.arguments.row, row, choice, is_cut=False)
        return self._once(("uncut", row, choice), mode, call)

    def alone(self, mode: Mode, row: int, choice: Slicings) -> Run:
        """One row with no padding."""
        call = partial(self.arguments.row, row, choice)
        return self._once(("alone", row, choice), mode, call, as_stock=False)

    def ragged(self, mode: Mode, junk: bool = True) -> Run:
        """The batch as ragged tensors. Without ``junk`` it has the real call's padding."""
        if (key := (("ragged", junk), mode)) not in self._made:
            with self.arguments.layout.scope.audited(Notices()) as scope:
                scope.is_trial = junk
                call = partial(self.arguments.batch, scope, junk or None)
                self._made[key] = self._once(key[0], mode, call, False)._replace(scope=scope)
        return self._made[key]

    def _once(
        self, name: Any, mode: Mode, make: Callable[[], Call], as_stock: bool = True, times: int = 1
    ) -> Run:
        if (name, mode) in self._made:
            return self._made[name, mode]
        try:
            with (
                torch.no_grad(),
                trial(self.function, make(), mode) as clone,
                ignoring_given_lengths() if as_stock else nullcontext(),
            ):
                before = random_state()
                output = [clone.call() for _ in range(times)][-1]
                draws = clone.has_generators or not is_same_state(before, random_state())
                changes = list(clone.changes()) if mode == Mode.CURRENT else []
            state = {key: x for key, x, _ in changes}
            run = Run(output, None, state, any(is_update for *_, is_update in changes), draws)
        except Exception as error:
            if must_propagate(error):
                raise
            run = Run(error=error.with_traceback(None))  # The frames hold the copy.
        self._made[name, mode] = run
        return run

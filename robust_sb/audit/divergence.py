"""Find the module and the line at which a row of a batch first differs from itself alone."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.audit.comparison import Pair, by_path, pairs
from robust_sb.ragged.notices import UNOWNED, Doubt, Scope, is_inner, line_of
from robust_sb.ragged.operation import Operation
from robust_sb.ragged.tensor import layout_of, plain

Differs = Callable[[Pair], bool]


def _differs(pair: Pair) -> bool:
    return not pair.is_close


class Divergence(TorchFunctionMode):
    """Finds the innermost module in whose own code a row first differs from itself alone.

    That is ``module``, or None if it is the code that calls them all. If the difference shows in
    the input of one of its children, that child is ``before``. ``cause`` is the operator from which
    the difference has come, if that is known.
    """

    def __init__(self, row: int, rows: int, differs: Differs = _differs) -> None:
        super().__init__()
        self.row, self.rows, self.differs = row, rows, differs
        self.module: Module | None = None
        self.before: Module | None = None
        self.cause: Doubt | None = None
        self._is_found = self._is_batch = False
        self._alone: dict[Hashable, Tensor] = {}
        self._calls: Counter[Hashable] = Counter()
        self._causes = WeakIdKeyDictionary()  # For each tensor that differs.

    @contextmanager
    def watching(self, modules: Iterable[tuple[Module, Module]], is_batch: bool) -> Iterator[None]:
        """Run the row alone within this, and then the batch. Each module comes with its copy."""
        self._is_batch, self._calls = is_batch, Counter()
        running: list[Module] = []

        def note(module: Module, is_input: bool, _: Module, *values: Any) -> None:
            running.append(module) if is_input else running.pop()
            x = next(iter(by_path(values[-1], Tensor).values()), None)
            if layout := layout_of(x):  # A hint holds within one module's own code.
                layout.scope.last_hint = None
            if x is not None and self._has_diverged((id(module), is_input), x, self.differs):
                outer = running[-2] if len(running) > 1 else None
                self.module, self.before = (outer, module) if is_input else (module, None)
                self.end_with(x)

        with ExitStack() as hooks:
            for module, clone in modules:
                if not isinstance(clone, torch.jit.ScriptModule):
                    hooks.enter_context(
                        clone.register_forward_pre_hook(partial(note, module, True))
                    )
                    hooks.enter_context(clone.register_forward_hook(partial(note, module, False)))
            yield

    def end_with(self, output: object) -> None:
        """Take the cause from ``output``, unless an earlier result has differed."""
        if self._is_batch and not self._is_found:
            causes = map(self._causes.get, by_path(output, Tensor).values())
            self.cause, self._is_found = next(filter(None, causes), None), True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, frame = Operation(func, args, kwargs or {}), sys._getframe(1)
        scope = op.layout.scope if op.ragged else Scope(UNOWNED)
        hint, y = scope.last_hint, op.run()
        x = args[0] if op.is_in_place else next(iter(by_path(y, Tensor).values()), None)
        is_ours = frame.f_globals.get("__name__", "").startswith("robust_sb.")
        while frame.f_back and is_inner(frame):
            frame = frame.f_back
        if not isinstance(x, Tensor) or self._is_found:
            return y
        line, layout = line_of(frame), layout_of(x)
        has_diverged = None if is_ours else self._has_diverged((line, op.name), x, _differs)
        cause = next(filter(None, map(self._causes.get, op.tensors)), None)
        if not cause and (has_diverged or (layout and layout.loss)):
            doubt = hint or (scope.doubts or {}).get(line)
            cause = doubt or Doubt(f"{line}, where `{op.name}` first gives it another result")
        if has_diverged is False and layout and layout.axes:  # What differed was in the padding.
            cause = None
        self._causes[x] = cause
        return y

    def _has_diverged(self, step: Hashable, x: Tensor, differs: Differs) -> bool | None:
        """Whether the row's part of ``x`` is not what this step gave it alone. None if unknown."""
        self._calls[step] += 1
        key = step, self._calls[step]
        if self._is_found or torch.compiler.is_compiling():
            return None
        if not self._is_batch:
            self._alone[key] = plain(x).detach().clone()
            return None
        found = pairs(x, self._alone.get(key), self.row, self.rows)
        return any(map(differs, found)) if found else None

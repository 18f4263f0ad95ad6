"""A call of a module that has no class of ours. It stops at the first rung that is shown right.

The ragged tensor goes into the module. If an audit finds that a row differs from itself alone, the
module at fault runs row by row from then on. If it cannot, it runs as on stock, with a warning.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import (
    is_in_backward,
    is_recomputation_over,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from robust_sb.core.diagnosis import describe, is_out_of_memory, is_too_short
from robust_sb.core.ranks import world_size
from robust_sb.core.reach import is_users
from robust_sb.ragged.arguments import Arguments, leading_layout
from robust_sb.ragged.audit import Audit, Finding
from robust_sb.ragged.by_row import ByRow
from robust_sb.ragged.clues import StockClues
from robust_sb.ragged.joining import NotByRowError, flattened
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import InexactError, Loss, Scope, Site, lengths_are_moot
from robust_sb.ragged.relative import as_shares, lengths_of
from robust_sb.ragged.statistics import holds_batch_statistics
from robust_sb.ragged.tensor import adopt, layout_of, mark, plain
from robust_sb.ragged.trial import CollectiveError, Mode, trial
from robust_sb.ragged.watch import Rung, watch_of

_TO_STAY_BATCHED = (
    "To keep it batched, use operators such as x.mean(1) in place of numbers that come from "
    "x.size(1), and keep the frames in torch."
)


def descend(
    module: Any, site: Site, function: Any, args: Any, kwargs: Any, method: str = "forward"
) -> Any:
    """``function(*args, **kwargs)``, which is a ``method`` of ``module``, on ragged arguments."""
    layout = leading_layout((args, kwargs))
    if layout.scope.is_audited and watch_of(module, method).cause is None:
        return function(*args, **kwargs)  # The audit of an outer module answers for this one.
    call = _Call(module, site, function, method, Arguments(args, kwargs, layout))
    if layout.loss:
        site.say_lost(layout.scope, layout.loss)
        return call.plainly(layout)
    return call.run() if layout.is_padded else call.unpadded()


class _Call:
    def __init__(
        self, module: Any, site: Site, function: Any, method: str, arguments: Arguments
    ) -> None:
        self.module, self.site, self.function = module, site, function
        self.arguments, self.watch = arguments, watch_of(module, method)
        self.scope = arguments.layout.scope

    def run(self) -> Any:
        """Make a padded call on its present rung, after an audit if one is due."""
        watch, arguments = self.watch, self.arguments
        with watch.lock:  # An audit changes the module's mode for a moment.
            if watch.cause is None and not is_in_backward() and watch.is_due(arguments.counts):
                self._audit()
        if watch.rung(self.module) == Rung.RAGGED:
            try:
                output, scope = self._ragged()
            except Exception as error:
                if must_pass(error):
                    raise
                return self._after_failure(error)
            if not set(scope.doubts or ()) <= watch.cleared and not is_in_backward():
                with watch.lock:
                    self._audit(list(scope.doubts or ()))
            if not ((watch.cause or scope.is_short) and self._can_split()):
                # A second call would count twice in any statistic or collective.
                self._say_what_is_unchecked() if watch.cause is None else self._say_as_stock()
                return output
        return self._by_row() if self._can_split() else self._as_stock()

    def unpadded(self) -> Any:
        """Make a call that has no padding. The input is extended if it is too short."""
        layout = self.arguments.layout
        if self.watch.mixes_rows and self.watch.rung(self.module) == Rung.BY_ROW:
            self.arguments = _with_rows_in_front(self.arguments)
            if len(self.arguments) > 1:
                return self._by_row()
        try:
            if layout.rows and self.watch.cause is None:
                return self._ragged()[0]
            return self.plainly(Layout(self.scope))
        except Exception as error:
            if must_pass(error) or not is_too_short(error):
                raise
            return self._extended(error)

    def plainly(self, layout: Layout) -> Any:
        """Make the call on plain tensors, and give ``layout`` to what it returns."""
        args, kwargs = plain(self.arguments.batch())
        with lengths_are_moot():
            return _marked(self.function(*args, **kwargs), layout)

    def _ragged(self) -> tuple[Any, Scope]:
        with self.scope.audited(self.site.notices) as scope:
            args, kwargs = self.arguments.batch(scope)
            with lengths_are_moot():
                output = self.function(*args, **kwargs)
        outer = self.scope if self.scope.is_audited else Scope(self.site.notices, scope.lengths)
        for leaf in tree_leaves(output):
            if (layout := layout_of(leaf)) and layout.scope is scope:
                # The audit has shown that an output whose lengths were lost has no padding.
                is_whole = layout.loss and not layout.loss.was_said
                adopt(leaf, Layout(outer) if is_whole else layout.within(outer))
        if isinstance(output, Tensor) and not layout_of(output):
            output = _marked(output, Layout(outer))
        return output, scope

    def _audit(self, doubts: Sequence[str] = ()) -> None:
        """Demote the modules at fault, the innermost first, until the call is exact."""
        watch, module = self.watch, self.module
        while watch.cause is None:
            audit = self._conclusive_audit(len(self.arguments) if doubts else watch.rows_to_try)
            finding = audit.finding
            doubts = [*finding.doubts, *doubts]
            watch.cleared.update(doubts)
            watch.relative |= finding.relative
            if finding.choice:
                watch.choices[self.arguments.ways] = finding.choice
            if finding.is_short and self._can_split():
                return
            if finding.row is None or finding.is_random:
                self._note_if_unchecked(finding, doubts)
                return
            if finding.mixes_rows:
                with trial(module, Mode.EVAL):
                    if holds_batch_statistics(module):  # Then no row can be what it is alone.
                        return
            self._demote(audit.parting().module, finding)

    def _conclusive_audit(self, rows: int) -> Audit:
        """Audit in training mode too, unless the module then draws at random or mixes its rows."""
        watch, make = self.watch, partial(Audit, self.function, self.module, self.arguments)
        is_checkable = not (watch.is_random_in_training or watch.mixes_rows_in_training)
        if _is_training(self.module) and is_checkable:
            audit = make(Mode.OWN_CODE)
            finding = audit.run(rows)
            if not (finding.obstacle or finding.is_random or finding.mixes_rows):
                return audit
            watch.is_random_in_training = bool(finding.obstacle or finding.is_random)
            audit = make(Mode.EVAL)
            is_mixing = finding.mixes_rows and not finding.is_random
            watch.mixes_rows_in_training = not audit.run(rows).mixes_rows and is_mixing
            return audit
        audit = make(Mode.EVAL)
        audit.run(rows)
        return audit

    def _demote(self, culprit: Any, finding: Finding) -> None:
        """Move down a rung the innermost module round ``culprit`` that takes ragged tensors."""
        cause = f"a row differs from itself alone {finding.by_how_much}"
        cause += f" (see {finding.doubts[0]})" if finding.doubts else ""
        outer = [m for m in _modules(self.module) if any(p is culprit for p in m.modules())]
        watches = [watch_of(m) for m in reversed(outer) if m is not self.module]
        watch = next((w for w in watches if w.cause is None), self.watch)
        watch.cause, watch.mixes_rows = cause, finding.mixes_rows
        watch.mixes_rows_in_training |= self.watch.mixes_rows_in_training and watch is self.watch
        # When a second module of a class fails, demote them all. Finding each would take minutes.
        alike = [watch_of(m) for m in _modules(self.module) if type(m) is type(culprit)]
        is_library = not (is_users(home := type(culprit).__module__) or home.startswith("torch."))
        if (
            watch in alike
            and is_library
            and self.watch not in alike
            and sum(w.cause is not None for w in alike) > 1
        ):
            for other in alike:
                other.cause = other.cause or f"others of its class do: {cause}"

    def _note_if_unchecked(self, finding: Finding, doubts: Sequence[str]) -> None:
        reason = "it draws at random even in eval mode" if finding.is_random else finding.obstacle
        if doubts and (reason or finding.gap is None):
            self.watch.cause = f"no audit can tell what happens at {doubts[0]}"
            if not reason:
                self.watch.obstacle = "its output has no axis for the rows"
        elif finding.is_random or not (reason and is_too_short(RuntimeError(reason))):
            self.watch.unaudited = reason

    def _say_what_is_unchecked(self) -> None:
        label = self.site.label(self.module)
        if self.watch.unaudited:
            message = f"{label} stays batched, but cannot be audited: {self.watch.unaudited}."
            self.site.say(f"{label}: unaudited", message)
        is_due = self.watch.is_scheduled
        if is_due and not _is_training(self.module) and holds_batch_statistics(self.module):
            self.site.say_shared_statistics(self.module)

    def _after_failure(self, error: Exception) -> Any:
        """Try the lower rungs after an error, since what runs on stock must run here."""
        cause = f"a ragged tensor made it raise {describe(error)[:200]}"
        if is_too_short(error) and self._can_split():
            return self._by_row()
        with trial(self.module, Mode.AS_IT_IS), suppress(Exception):
            args, kwargs = plain(self.arguments.copy())
            with suppress(CollectiveError):
                self.function(*args, **kwargs)
            self.watch.cause = cause
        if self.watch.cause is None:
            raise error
        return self._by_row() if self._can_split() else self._as_stock()

    def _can_split(self) -> bool:
        """Whether the module can run row by row. One that makes collective calls cannot."""
        watch = self.watch
        if watch.is_silent is None and world_size() > 1:
            watch.is_silent = True
            with trial(self.module, Mode.TRAIN), suppress(Exception):
                try:
                    args, kwargs = plain(self.arguments.copy())
                    self.function(*args, **kwargs)
                except CollectiveError:
                    watch.is_silent, watch.obstacle = False, "it talks to the other processes"
        return watch.hindrance(self.module) is None

    def _by_row(self) -> Any:
        watch, arguments, label = self.watch, self.arguments, self.site.label(self.module)
        choice = next(arguments.choices())
        if any(len(ways) > 1 for ways in arguments.ways):
            if arguments.ways not in watch.choices:
                audit = Audit(self._on_plain, self.module, arguments, of_module=False)
                watch.choices[arguments.ways] = audit.run().choice or choice
            choice = watch.choices[arguments.ways]
        rows = ByRow(self.function, self.module)
        try:
            output = rows.run(
                arguments, choice, StockClues(self._on_plain, self.module, arguments, watch.clues)
            )
        except Exception as error:
            if must_pass(error) or is_too_short(error):
                raise
            why = str(error) if isinstance(error, NotByRowError) else describe(error)[:200]
            watch.cause = watch.cause or "a row is too short for it"
            return self._as_stock(why)
        # The result is exact either way, and only the author of the code can do anything about it.
        if watch.cause and not type(self.module).__module__.startswith("transformers."):
            message = f"{label} runs row by row, since {watch.cause}. {_TO_STAY_BATCHED}"
            self.site.say(f"{label}: by row", message)
        self._say_if_extended(rows)
        return self._with_relative_lengths(output)

    def _on_plain(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*plain(args), **plain(kwargs))

    def _with_relative_lengths(self, output: Any) -> Any:
        """Replace returned relative lengths, which are 1 for a row alone, by the batch's."""
        leaves, spec = flattened(output)
        first: Any = next((x for x in leaves if (own := layout_of(x)) and own.times), None)
        for number in self.watch.relative & {*range(len(leaves))} if first is not None else ():
            leaves[number] = as_shares(lengths_of(first), first.row_layout)
        return tree_unflatten(leaves, spec)

    def _as_stock(self, why: str | None = None) -> Any:
        loss = Loss(self.site.label(self.module), self._why_as_stock(why), True)
        output = self.plainly(Layout(self.scope, loss=loss))
        self._say_as_stock(why)
        return output

    def _say_as_stock(self, why: str | None = None) -> None:
        self.site.notices.say_inexact(self.site.label(self.module), self._why_as_stock(why))

    def _why_as_stock(self, why: str | None) -> str:
        return (
            f"{self.site.label(self.module)} runs on the padded batch, as on stock, since "
            f"{self.watch.cause} and it cannot run row by row: "
            f"{why or self.watch.hindrance(self.module)}. Move the code at fault into a module of "
            "its own, with no batch statistics in it, that returns one result for each row."
        )

    def _extended(self, error: Exception) -> Any:
        """Run with the input extended, along whichever axis ends the error."""
        leaves, spec = self.arguments.leaves, self.arguments.spec
        place = next(i for i, leaf in enumerate(leaves) if layout_of(leaf))
        x, layout = plain(leaves[place]), leaves[place].row_layout

        def call(longer: Tensor) -> Any:
            args, kwargs = tree_unflatten([*leaves[:place], longer, *leaves[place + 1 :]], spec)
            return self._on_plain(*args, **kwargs)

        dims = [axis.dim for axis in layout.times] or [getattr(self.module, "_time_dim", 1), -1]
        for dim in dict.fromkeys(dim % x.dim() for dim in dims):
            rows = ByRow(call, self.module)
            with suppress(RuntimeError, ValueError, AssertionError):
                output = _marked(rows.on_whole(x, dim), Layout(self.scope))
                self._say_if_extended(rows)
                return output
        raise error

    def _say_if_extended(self, rows: ByRow) -> None:
        if rows.extended:
            message = f"needs {rows.extended} frames, so shorter rows are extended with zeros."
            self.site.say("fallback", f"{self.site.label(self.module)} {message}")


def _is_training(module: Any) -> bool:
    return getattr(module, "training", False)


def _modules(root: Any) -> list[torch.nn.Module]:
    return list(root.modules()) if isinstance(root, torch.nn.Module) else []


def must_pass(error: Exception) -> bool:
    """Whether no other way of making the call may be tried after ``error``."""
    return (
        isinstance(error, InexactError) or is_out_of_memory(error) or is_recomputation_over(error)
    )


def _marked(output: Any, layout: Layout) -> Any:
    def marked(leaf: Any) -> Any:
        return mark(leaf, layout) if isinstance(leaf, Tensor) and leaf.dim() > 1 else leaf

    has_tensor = any(isinstance(leaf, Tensor) for leaf in tree_leaves(output))
    return tree_map(marked, output) if has_tensor else output


def _with_rows_in_front(arguments: Arguments) -> Arguments:
    def with_rows(leaf: Any) -> Any:
        if (layout := layout_of(leaf)) is None or layout.axes or len(leaf) < 2:
            return leaf
        return mark(leaf, Layout(layout.scope, tuple(range(len(leaf))), Axis(0, len(leaf))))

    return Arguments(*tree_map(with_rows, arguments.batch()))

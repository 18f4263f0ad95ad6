"""A call of a module that has no class of ours. It runs on the first rung that has passed.

1. As it is, on plain tensors, if the module ignores its padding by itself.
2. With ragged tensors, whose operators leave the padding out.
3. Row by row, if its rows do not meet.
4. On the padded batch as on stock, with a warning.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from robust_sb.audit.arguments import Arguments, leading_layout
from robust_sb.audit.comparison import with_lengths
from robust_sb.audit.explicit import ignoring_given_lengths
from robust_sb.audit.questions import ROWS_MEET, Audit
from robust_sb.audit.rows import ByRow
from robust_sb.audit.short import at_any_length, finite_on_one_frame
from robust_sb.audit.trial import must_propagate
from robust_sb.audit.verdict import (
    AuditState,
    Failed,
    NoVerdict,
    Passed,
    Rung,
    Split,
    Verdict,
    record_of,
)
from robust_sb.compat import torch_internals as internals
from robust_sb.core.context import extending, is_extending, setting
from robust_sb.core.diagnosis import InputTooShortError, brief, has_nan, is_too_short
from robust_sb.ragged.constants import CONSTANTS, with_own_constants
from robust_sb.ragged.joining import NotByRowError, flattened
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.means import PHASE
from robust_sb.ragged.notices import LostLengths, Scope, Site, suppress_length_warnings
from robust_sb.ragged.operation import finite_in_padding
from robust_sb.ragged.relative import lengths_of, mark_lengths
from robust_sb.ragged.tensor import layout_of, mark, mark_in_place, plain
from robust_sb.swap.given import Args, Function, Kwargs, parameters_of
from robust_sb.swap.statistics import holds_batch_statistics


def call_on_ladder(
    module: object,
    site: Site,
    function: Function,
    args: Args,
    kwargs: Kwargs,
    method: str = "forward",
) -> Any:
    """``function(*args, **kwargs)``, which is a ``method`` of ``module``, on ragged arguments."""
    layout = leading_layout((args, kwargs))
    if layout.scope.is_audited:
        if not record_of(module).is_suspect:
            return function(*args, **kwargs)  # The audit of an outer module answers for this one.
        layout.scope.may_read_padding = True
    call = _Call(module, site, function, Arguments(args, kwargs, layout), method)
    with extending(), setting(CONSTANTS, None):
        if layout.loss:
            site.warn_lost(layout.scope, layout.loss)
            return call.on_plain_tensors(layout)
        return call.padded() if layout.is_padded else call.unpadded()


class _Call:
    def __init__(
        self, module: object, site: Site, function: Function, arguments: Arguments, method: str
    ) -> None:
        self.module, self.site, self._function, self.arguments = module, site, function, arguments
        self.method, self.may_extend = method, not is_extending()
        self.constants = CONSTANTS.get()  # Of an outer call, for which they go on being followed.
        self.scope, self.label = arguments.layout.scope, site.label(module)
        # Inside another module's call, the outermost decides whether to run as it is.
        kind = method, (self.scope.is_audited, internals.count_training(module), arguments.form)
        audits = record_of(module).audits
        self.state = audits.get(kind) or audits.setdefault(kind, AuditState())

    @property
    def function(self) -> Any:
        is_needed = self.state.needs_constants
        return partial(with_own_constants, self._function) if is_needed else self._function

    def padded(self) -> Any:
        """Make a padded call on its rung, after an audit if one is due."""
        state, lengths = self.state, self.arguments.padded_lengths
        with state.lock:
            if not internals.is_in_backward() and state.count_call(lengths):
                self._audit(state.lengths_to_try(lengths))
        if (rung := state.rung) not in (Rung.AS_IT_IS, Rung.RAGGED):
            return self._on(rung)
        try:
            output, scope = self._ragged() if rung == Rung.RAGGED else (self._on(rung), None)
        except Exception as error:
            if must_propagate(error) or internals.is_in_backward():
                raise
            self._audit(lengths)  # What runs on stock must run here.
            if state.rung == rung:
                raise
            return self._on(state.rung)
        return self._checked(output, scope) if scope else output

    def unpadded(self) -> Any:
        """Make a call that has no padding."""
        if self.arguments.layout.rows:
            try:
                return self._ragged()[0]
            except Exception as error:  # What runs on stock must run here.
                if must_propagate(error):
                    raise
        return self.on_plain_tensors(Layout(self.scope))

    def on_plain_tensors(self, layout: Layout) -> Any:
        """Make the call on plain tensors, and give ``layout`` to what it returns."""
        module, call = self.module, plain(self.arguments.batch())
        with suppress_length_warnings():
            if not self.may_extend:
                return _marked(self.function(*call[0], **call[1]), layout)
            dims = (axis.dim for axis in self.arguments.layout.times)
            names, dim = parameters_of(module, self.method), next(dims, -1)
            return _marked(
                at_any_length(module, self.site, self.function, names, call, dim), layout
            )

    def _audit(self, lengths: list[int]) -> None:
        """Get a verdict. While a module inside may be at fault, have it audited, and try again."""
        with (state := self.state).lock:
            while True:
                audit = Audit(self.function, self.module, self.arguments, lengths)
                verdict = audit.of_ragged()
                if state.may_run_as_it_is and (not self.scope.is_audited or audit.drops_lengths):
                    on_plain = audit.of_plain(verdict)
                    state.may_run_as_it_is = not isinstance(on_plain, Failed)
                    if isinstance(on_plain, Passed):
                        verdict = on_plain
                        break
                if not self._audit_a_child(audit, verdict):
                    break
            if (
                isinstance(verdict, Failed)
                and not state.needs_constants
                and verdict.row is not None
            ):
                function = partial(with_own_constants, self._function)
                again = Audit(function, self.module, self.arguments, lengths).of_ragged()
                if isinstance(again, Passed):
                    verdict, state.needs_constants = again, True
            if isinstance(verdict, Failed):
                verdict = audit.explained(verdict)
            if not isinstance(verdict, Passed):
                state.split = audit.split()
            elif isinstance(state.verdict, Passed):
                verdict = replace(verdict, doubts=verdict.doubts | state.verdict.doubts)
            state.verdict = verdict
            state.lengths.update(audit.lengths)

    def _audit_a_child(self, audit: Audit, verdict: Verdict) -> bool:
        """Have modules inside this one audited by themselves. Returns whether any is new."""
        parts = list(self.module.modules())[1:] if isinstance(self.module, Module) else []
        if isinstance(verdict, Failed) and verdict.row is not None:
            # The nearest module round the fault, and the others of its class.
            culprit = audit.divergence(verdict.row).module if parts else None
            outer = [part for part in parts if any(m is culprit for m in part.modules())]
            kind = next((type(m) for m in outer[::-1] if not record_of(m).is_suspect), None)
            suspects = [part for part in parts if type(part) is kind]
        elif isinstance(verdict, Passed) and not self.state.may_run_as_it_is:
            # No row of its output could be compared, as in a loss. Its children's may be.
            suspects = (
                [] if audit.covered or verdict.is_provisional else _children_called(self.module)
            )
        else:
            is_doubted = isinstance(verdict, NoVerdict) and bool(audit.doubts)
            suspects = _children_called(self.module) if is_doubted else []
        records = [record for record in map(record_of, suspects) if not record.is_suspect]
        for record in records:
            record.is_suspect = True
        return bool(records)

    def _on(self, rung: Rung) -> Any:
        if rung == Rung.RAGGED:
            return self._checked(*self._ragged())
        if rung == Rung.AS_IT_IS:
            return self._as_it_is()
        return self._by_row() if rung == Rung.BY_ROW else self._as_stock()

    def _as_it_is(self) -> Any:
        verdict, given = self.state.verdict, self.arguments.leaves
        assert isinstance(verdict, Passed) and verdict.axes is not None
        with internals.as_plain_tensors():  # Its mask may multiply, and NaN times 0 is NaN.
            leaves = list(map(finite_in_padding, given))
        args, kwargs = plain(internals.tree_unflatten(leaves, self.arguments.spec))
        pairs = zip(given, leaves, strict=True)
        inputs = [(x, y, internals.edits_of(y)) for x, y in pairs if y is not x]
        with suppress_length_warnings(), ignoring_given_lengths():
            output = self.function(*args, **kwargs)
        for x, y, edits in inputs:
            if internals.edits_of(y) != edits:  # The caller is to see what it changed in place.
                plain(x).copy_(y)
        self._say_caveat(verdict)
        scope = self.scope if self.scope.is_audited else self.scope.under(self.site.notices)
        return with_lengths(output, verdict.axes, self.arguments, scope, self.label)

    def _ragged(self) -> tuple[Any, Scope]:
        with self.scope.audited(self.site.notices) as scope:
            args, kwargs = self.arguments.batch(scope)
            with suppress_length_warnings(), setting(CONSTANTS, self.constants):
                output = self.function(*args, **kwargs)
        outer = self.scope if self.scope.is_audited else scope.under(self.site.notices)
        for leaf in internals.tree_leaves(output):
            if (layout := layout_of(leaf)) and layout.scope is scope:
                # The audit has shown that an output whose lengths were lost has no padding.
                is_whole = layout.loss and not layout.loss.was_said
                mark_in_place(leaf, Layout(outer) if is_whole else layout.within(outer))
        if isinstance(output, Tensor) and not layout_of(output):
            output = _marked(output, Layout(outer))
        return output, scope

    def _checked(self, output: object, scope: Scope) -> Any:
        """A ragged call's output, or a lower rung's if a row was too short or a new audit fails."""
        state, lengths = self.state, self.arguments.padded_lengths
        cleared = state.verdict.doubts if isinstance(state.verdict, Passed) else frozenset()
        is_short = scope.short_rows or (scope.has_one_frame and has_nan(_own_part(output)))
        doubts = {(line, bool(scope.short_rows)) for line in scope.doubts or ()}
        if not (cleared >= doubts or internals.is_in_backward()):
            needed = state.needs_constants
            self._audit(lengths)
            if state.needs_constants != needed:
                output = self._ragged()[0]
        rung = state.rung
        if self.scope.is_audited:  # The outermost call extends them, as it does for a row alone.
            self.scope.short_rows |= scope.short_rows
            self.scope.has_one_frame |= scope.has_one_frame
        if rung != Rung.RAGGED or (is_short and not self.scope.is_audited):
            if state.split is None:
                state.split = Audit(self.function, self.module, self.arguments, lengths).split()
            if rung == Rung.AS_IT_IS and not state.split.has_effects:
                return self._as_it_is()
            if not state.split.obstacle:
                return self._by_row()
            if rung == Rung.RAGGED and not internals.count_training(self.module):
                cause = f"a row is too short for it, and {state.split.obstacle}"
                message = f"may give a row another result than it gets alone, since {cause}."
                self.site.warn_inexact(self.module, "short", message)
        if rung == Rung.AS_STOCK:
            self.site.notices.warn_inexact(self.label, self._why_as_stock())
        elif isinstance(state.verdict, Passed):
            self._say_caveat(state.verdict)
        return output

    def _by_row(self) -> Any:
        state, rows = self.state, ByRow(self.function)
        split = state.split or Split()
        try:
            output = rows.run(self.arguments, split.choice, split.batch_dims)
            if (self.may_extend or self.scope.is_audited) and has_nan(plain(output)):
                again = ByRow(partial(finite_on_one_frame, self.function))
                with suppress(InputTooShortError):
                    output, rows = again.run(self.arguments, split.choice, split.batch_dims), again
        except Exception as error:
            if must_propagate(error) or is_too_short(error):
                raise
            why = str(error) if isinstance(error, NotByRowError) else brief(error)
            state.split = replace(split, obstacle=why)
            return self._as_stock()
        # The result is exact, and only the author of the code can make it faster.
        is_a_librarys = type(self.module).__module__.startswith("transformers.")
        if state.rung == Rung.BY_ROW and not (is_a_librarys or state.is_provisional):
            message = f"{self.label} runs row by row, since {self._reason}. {self._advice}"
            self.site.warn(f"{self.label}: by row", message.strip())
        if rows.extended and self.scope.is_audited:
            self.arguments.layout.note_short(
                0 < n < rows.extended.size for n in self.arguments.counts
            )
        else:
            rows.warn_if_extended(self.site, self.module)
        leaves, spec = flattened(output)
        first: Any = next((x for x in leaves if (own := layout_of(x)) and own.times), None)
        for number in split.relative if first is not None else ():  # They are 1 for a row alone.
            leaves[number] = mark_lengths(lengths_of(first), first.row_layout)
        if split.of_batch:
            whole = flattened(self.on_plain_tensors(Layout(self.scope)))[0]
            leaves = [whole[i] if i in split.of_batch else y for i, y in enumerate(leaves)]
            message = "takes its outputs that have no axis for the rows from the padded batch."
            self.site.warn_inexact(self.module, "of batch", message)
        return internals.tree_unflatten(leaves, spec)

    def _as_stock(self) -> Any:
        state, (args, kwargs) = self.state, self.arguments.batch()
        is_open = isinstance(state.verdict, NoVerdict) and not (state.split or Split()).has_effects
        if is_open and self.scope.is_audited:  # The outer module's audit may show more.
            with setting(CONSTANTS, self.constants):
                return self.function(*args, **kwargs)
        message = self._why_as_stock()
        output = self.on_plain_tensors(
            Layout(self.scope, loss=LostLengths(self.label, message, True))
        )
        self.site.notices.warn_inexact(self.label, message)
        return output

    @property
    def _reason(self) -> str:
        verdict = self.state.verdict
        return verdict.reason if isinstance(verdict, Failed | NoVerdict) else "a row is too short"

    @property
    def _advice(self) -> str:
        return self.state.verdict.advice if isinstance(self.state.verdict, Failed) else ""

    def _why_as_stock(self) -> str:
        split = self.state.split or Split()
        message = (
            f"{self.label} runs on the padded batch, as on stock, since {self._reason}, and it "
            f"cannot run row by row: {split.obstacle}."
        )
        return " ".join(filter(None, (message, self._advice, split.advice)))

    def _say_caveat(self, verdict: Passed) -> None:
        if verdict.caveat == ROWS_MEET and PHASE.get():  # In a recipe, they meet on purpose.
            return
        if verdict.caveat:
            self.site.warn(f"{self.label}: caveat", f"{self.label} {verdict.caveat}.")
        is_checked = self.state.calls == 1 and not getattr(self.module, "training", False)
        if is_checked and holds_batch_statistics(self.module):
            self.site.warn_shared_statistics(self.module)


def _children_called(module: object) -> list[Module]:
    """The children of ``module``, with those of a list or dict of modules in its place."""
    children = module.children() if isinstance(module, Module) else ()
    return [
        part
        for child in children
        for part in (_children_called(child) if type(child).forward is Module.forward else [child])
    ]


def _own_part(output: object) -> Any:
    return internals.tree_map(lambda y: own.fill(plain(y)) if (own := layout_of(y)) else y, output)


def _marked(output: object, layout: Layout) -> Any:
    def marked(leaf: object) -> Any:
        return mark(leaf, layout) if isinstance(leaf, Tensor) and leaf.dim() > 1 else leaf

    has_tensor = any(isinstance(leaf, Tensor) for leaf in internals.tree_leaves(output))
    return internals.tree_map(marked, output) if has_tensor else output

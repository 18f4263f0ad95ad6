"""The audit of one padded call, on copies of its module. It asks two questions.

1. Does the call read its padding? Run the batch twice with one seed, with zeros and with junk in
   the padding. The shapes are equal, so this works with dropout, across rows and for a loss.
2. Is a row what it is alone? This needs a mode that draws nothing. If an output changes with the
   other rows, the rows meet there on purpose, and it is left out.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from robust_sb.audit.arguments import Arguments, Slicings
from robust_sb.audit.comparison import (
    Axes,
    Pair,
    Path,
    axes_from,
    axes_like,
    batch_dim,
    by_path,
    is_same,
    pairs,
    with_lengths,
)
from robust_sb.audit.divergence import Divergence
from robust_sb.audit.runs import Run, Runs
from robust_sb.audit.trial import CollectiveError, Mode, UncopyableError, find_divergence
from robust_sb.audit.verdict import Failed, NoVerdict, Passed, Split, Verdict
from robust_sb.compat.torch_internals import count_training, tree_leaves
from robust_sb.core.diagnosis import brief, is_too_short
from robust_sb.ragged.joining import flattened, is_opaque
from robust_sb.ragged.notices import UNOWNED, Doubt, Notices, Scope
from robust_sb.ragged.tensor import layout_of
from robust_sb.swap.given import Function
from robust_sb.swap.statistics import holds_batch_statistics

ROWS_MEET = "mixes the rows of a batch, so a row's result depends on the others"
_PART_IT = "Move the code at fault into a module of its own, which gives a result for each row."
_LET_IT_BE_COPIED = "Keep locks and open files outside it."


class Audit:
    """The audit of ``function``, which calls ``module``. Rows of these ``lengths`` run alone."""

    def __init__(self, function: Function, module: Any, arguments: Arguments, lengths: list[int]):
        self.module, self.arguments, self.runs = module, arguments, Runs(function, arguments)
        self.lengths, counts = lengths, arguments.counts
        self.longest = counts.index(max(counts))
        is_training = count_training(module) or holds_batch_statistics(module)
        self.current = Mode.CURRENT if is_training else Mode.EVAL

    def of_ragged(self) -> Verdict:
        """Whether the call is right on ragged tensors."""
        if isinstance(self.module, torch.jit.ScriptModule):
            return Failed("TorchScript takes no lengths")
        now, steady = self._ragged_now, self.runs.ragged(self.steady)
        if error := now.error or steady.error:
            return self._after(error)
        if self._crop_line:
            return Failed(f"it cuts at a part of the padded size (see {self._crop_line})")
        if self.doubts:
            self.lengths = self.arguments.padded_lengths
        verdict = self._compare_alone(steady.output)
        is_covered = self.covered >= by_path(now.output, Tensor).keys()
        if isinstance(verdict, Passed) and (self.doubts or not is_covered or now is not steady):
            mode = self.steady if now is steady else self.current
            real = by_path(self.runs.ragged(mode, junk=False).output)
            for path, y in by_path(now.output).items():
                # Where its lengths are not known, only a row alone shows which part is padding.
                is_unknown = path in self.covered and not ((own := layout_of(y)) and own.axes)
                if not (is_unknown or is_same(y, real.get(path))):
                    verdict = Failed("it reads the padding")
        if isinstance(verdict, Passed) and self.doubts and self._rows:
            if not self.covered:
                place = next(iter(self.doubts.values())).place
                reason = f"no row alone shows what happens at {place}"
                return NoVerdict(reason, verdict.is_provisional)
            cleared = frozenset((line, bool(self._short_rows)) for line in self.doubts)
            return Passed(None, cleared, True, verdict.caveat)
        return verdict

    def explained(self, verdict: Failed) -> Failed:
        """``verdict``, with the line that is at fault if it can be found."""
        if self._crop_line:
            return verdict
        row = next(iter(self._alone), None) if verdict.row is None else verdict.row
        cause = None if row is None or self._ragged_now.error else self.divergence(row).cause
        if not (cause := cause or next(iter(self.doubts.values()), None)):
            return verdict
        return Failed(f"{verdict.reason} (see {cause.place})", verdict.row, cause.advice)

    def of_plain(self, ragged: Verdict) -> Verdict:
        """Whether the call should run on plain tensors, given the verdict on ``ragged`` ones."""
        zeros, now = self.runs.plain(self.current), self._ragged_now
        if zeros.error or self._stock.error:
            return NoVerdict("it does not run on plain tensors")
        if (axes := self._axes(zeros.output)) is None:
            return NoVerdict("the lengths of its output cannot be told")
        marked = partial(
            with_lengths, axes=axes, arguments=self.arguments, scope=Scope(UNOWNED), label=""
        )
        may_read_padding = now.scope is None or now.scope.may_read_padding
        if isinstance(ragged, Passed) and may_read_padding and _agree(now, now.output, zeros):
            return NoVerdict("one batch proves nothing, and the ragged tensor changes nothing")
        if not _agree(zeros, marked(zeros.output), self.runs.plain(self.current, junk=True)):
            return Failed("it reads the padding")
        verdict = self._compare_alone(marked(self._stock.output))
        if not isinstance(verdict, Passed):
            return verdict
        if verdict.is_provisional:
            return NoVerdict("no padded row is long enough to run alone")
        is_open = may_read_padding or bool(self.doubts) or not isinstance(ragged, Passed)
        return Passed(axes, frozenset(), is_open, verdict.caveat)

    def split(self) -> Split:
        """How the call can run row by row. It cannot if that would change what it computes."""
        now = self.runs.plain(self.current)
        for is_so, effect, advice in (
            (holds_batch_statistics(self.module), "it takes statistics across the rows", _PART_IT),
            (isinstance(now.error, CollectiveError), "it talks to the other processes", _PART_IT),
            (now.updates, "each call updates its buffers or weights", _PART_IT),
            (isinstance(now.error, UncopyableError), "it may count its calls", _LET_IT_BE_COPIED),
        ):
            if is_so:
                return Split(obstacle=effect, advice=advice, has_effects=True)
        if self._crop_line:
            return Split(obstacle="it crops its own mask there too")
        if now.error:  # If the whole batch is too short, so is each row, which is then extended.
            return Split(self.choice, obstacle=None if is_too_short(now.error) else "it raises")
        longest, rows = self._longest, {self.longest, *self._rows[:1]}
        if (
            longest.error
            or self._mixing_rows
            or any(self._changed_by_other_rows(self.current, row) for row in rows)
        ):
            return Split(obstacle="its rows meet", advice=_PART_IT)
        batch, own = flattened(self._stock.output)[0], flattened(longest.output)[0]
        if len(batch) != len(own) or any(map(is_opaque, batch)):
            return Split(obstacle="its results cannot be joined")
        alone = flattened(next(iter(self._alone.values()), longest.output))[0]
        axes, relative, of_batch = [], set(), set()
        for number, (y, x, short) in enumerate(zip_longest(batch, own, alone[: len(own)])):
            axes.append(axis := batch_dim(y, x, len(self.arguments)))
            if axis is None and isinstance(y, Tensor | float) and not is_same(y, x):
                of_batch.add(number)
            elif axis == 0 and isinstance(short, Tensor) and Pair(y, y, short).is_relative_lengths:
                relative.add(number)
        if of_batch and set(axes) == {None}:
            return Split(obstacle="its output has no axis for the rows", advice=_PART_IT)
        return Split(self.choice, tuple(axes), frozenset(relative), frozenset(of_batch))

    @torch.no_grad()
    def divergence(self, row: int) -> Divergence:
        """Where ``row`` first differs from itself alone."""

        def differs(pair: Pair) -> bool:  # A module may also drop the lengths.
            return not (pair if layout_of(pair.batched) else pair.knowing_its_lengths()).is_close

        divergence = Divergence(row, len(self.arguments), differs)
        with self.arguments.layout.scope.audited(Notices()) as scope:
            scope.is_trial = True
            calls = self.arguments.row(row, self.choice), self.arguments.batch(scope, junk=True)
            find_divergence(divergence, self.runs.function, *calls, self.steady)
        return divergence

    @property
    def drops_lengths(self) -> bool:
        """Whether a ragged tensor comes out plain, as it does from a scripted function."""
        run = self._ragged_now
        is_plain = isinstance(run.output, Tensor) and not layout_of(run.output)
        return is_plain and not (run.scope and run.scope.may_read_padding)

    @cached_property
    def steady(self) -> Mode:
        """The mode for comparing rows: the nearest to the current one that is deterministic."""
        if self.current == Mode.EVAL:
            return Mode.EVAL
        run = self.runs.plain(Mode.OWN_CODE)
        return Mode.EVAL if run.error or run.draws else Mode.OWN_CODE

    @cached_property
    def choice(self) -> Slicings:
        """The slicing of the arguments with which the longest row agrees and a padded one runs."""
        choices, best = list(self.arguments.choices()), []
        for choice in choices if len(choices) > 1 else ():
            runs = all(not self.runs.alone(self.steady, r, choice).error for r in self._rows[-1:])
            best.append((self._differing_in_longest(choice) == set(), runs))
            if all(best[-1]):
                break
        return choices[best.index(max(best)) if best else 0]

    def _compare_alone(self, output: object) -> Verdict:
        """Compare each tried row of a batch's ragged ``output`` with that row alone."""
        if error := self._stock.error:
            return Passed(caveat=f"cannot be audited: on plain tensors it raised {brief(error)}")
        differing = [(row, pair) for row, pair in self._pairs(output) if not pair.is_close]
        if (differing or self._mixing_rows) and self._is_random:
            return Passed(caveat="cannot be audited: it draws at random even in eval mode")
        meets = bool(self._mixing_rows)
        for row, pair in differing:
            if pair.path not in self._changed_by_other_rows(self.steady, row):
                return Failed(f"a row differs from itself alone {pair.by_how_much}", row)
            meets = True
        found = pairs(self._stock.output, self._longest.output, self.longest, len(self.arguments))
        if self._alone or self._mixing_rows.issuperset(pair.path for pair in found):
            return Passed(caveat=ROWS_MEET if meets and self.current == Mode.EVAL else None)
        errors = (self.runs.alone(self.steady, row, self.choice).error for row in self._rows)
        if error := next((e for e in errors if e and not is_too_short(e)), None):
            return NoVerdict(f"a row alone raised {brief(error)}")
        return Passed(is_provisional=True)

    def _after(self, error: Exception) -> Verdict:
        """The verdict on a ragged call that raised."""
        if isinstance(error, UncopyableError | CollectiveError):
            return NoVerdict(f"it cannot be audited: {error}")
        if is_too_short(error) or self._stock.error:
            return NoVerdict(f"it raised {brief(error)}", is_provisional=True)
        return Failed(f"a ragged tensor made it raise {brief(error)}")

    def _axes(self, output: object) -> dict[Path, Axes] | None:
        """The axes of each plain output that needs lengths. None if some cannot be told."""
        if any(map(is_opaque, tree_leaves(output))):
            return None
        ragged, found = by_path(self._ragged_now.output), {}
        for number, (path, y) in enumerate(by_path(output, Tensor).items()):
            layout = layout_of(ragged.get(path))
            if layout and not layout.loss:
                axes = axes_like(layout, y, self.arguments)
            elif number and not layout and (path in ragged or not y.is_floating_point()):
                continue  # Such as a mask, which the ragged call leaves plain too.
            else:
                alone = {row: by_path(own).get(path) for row, own in self._alone.items()}
                axes = axes_from(alone, y, self.arguments)
                axes = None if axes and axes.times and path in self._mixing_rows else axes
            if axes is None:
                return None
            found[path] = axes
        return found

    def _pairs(self, output: object) -> Iterator[tuple[int, Pair]]:
        """Each row that runs alone with each output of it, but for those in which rows meet."""
        first = next(iter(by_path(output, Tensor)), None)
        for row, alone in self._alone.items():
            for pair in pairs(output, alone, row, len(self.arguments)):
                if pair.path not in self._mixing_rows and not pair.is_relative_lengths:
                    yield row, pair.knowing_its_lengths() if pair.path == first else pair

    def _changed_by_other_rows(self, mode: Mode, row: int) -> set[Path]:
        """The outputs in which ``row`` changes when the other rows do."""
        like, runs = self._longest.output, (self.runs.plain(mode), self.runs.among(mode, row))
        before, after = (
            {pair.path: pair.own for pair in pairs(run.output, like, row, len(self.arguments))}
            for run in runs
        )
        return {path for path in before.keys() & after if not is_same(before[path], after[path])}

    def _differing_in_longest(self, choice: Slicings) -> set[Path]:
        """The outputs in which the longest row differs from itself with the same padding."""
        run, rows = self.runs.uncut(self.steady, self.longest, choice), len(self.arguments)
        if run.error:  # It needs the other rows.
            return set(by_path(self._stock.output, Tensor))
        found = pairs(self._stock.output, run.output, self.longest, rows)
        return {pair.path for pair in found if not pair.is_close or pair.pairs_rows(rows)}

    @cached_property
    def _mixing_rows(self) -> set[Path]:
        """The outputs in which the rows meet.

        A code may flip on a near tie, since a row alone is rounded otherwise. So codes along time
        count only if they also move with the other rows, in a batch of the same shape.
        """
        unlike, outputs = (
            self._differing_in_longest(self.choice),
            by_path(self._stock.output, Tensor),
        )
        codes = {p for p, y in outputs.items() if y.dim() > 1 and y.dtype == torch.long} & unlike
        if not codes or self._longest.error:
            return unlike
        found = pairs(self._stock.output, self._longest.output, self.longest, len(self.arguments))
        codes &= {pair.path for pair in found if not pair.pairs_rows(len(self.arguments))}
        return unlike - (codes - self._changed_by_other_rows(self.steady, self.longest))

    @cached_property
    def covered(self) -> set[Path]:
        """The ragged call's outputs that have been compared with rows alone, and agree."""
        if self._stock.error:
            return set()
        found = list(self._pairs(self.runs.ragged(self.steady).output))
        return {p.path for _, p in found} - {p.path for _, p in found if not p.is_close}

    @cached_property
    def _crop_line(self) -> str | None:
        """Where it crops by the padded size, if it is given lengths and ignores its padding."""
        given = (x for x in self.arguments.leaves if isinstance(x, Tensor) and not layout_of(x))
        if not ((scope := self._ragged_now.scope) and scope.crop and list(given)):
            return None
        zeros, junk = self.runs.plain(self.current), self.runs.plain(self.current, junk=True)
        return scope.crop if not zeros.error and _agree(zeros, zeros.output, junk) else None

    @cached_property
    def _is_random(self) -> bool:
        first, again = self._stock, partial(self.runs.plain, self.steady, times=2)
        return first.draws and not _agree(first, first.output, again())

    @property
    def _ragged_now(self) -> Run:
        """The ragged call in the current mode, unless it makes collective calls there."""
        if isinstance(self.module, torch.jit.ScriptModule):
            return Run()
        run = self.runs.ragged(self.current)
        return self.runs.ragged(self.steady) if isinstance(run.error, CollectiveError) else run

    @property
    def _stock(self) -> Run:
        return self.runs.plain(self.steady)

    @property
    def _longest(self) -> Run:
        return self.runs.uncut(self.steady, self.longest, self.choice)

    @property
    def doubts(self) -> dict[str, Doubt]:
        """By the line, where an operator of the ragged call could not vouch for its result."""
        scope = self._ragged_now.scope
        return (scope and scope.doubts) or {}

    @property
    def _rows(self) -> list[int]:
        """The rows to try. One that is too short for an operator never runs in the batch."""
        rows = (self.arguments.counts.index(length) for length in self.lengths)
        return [row for row in rows if self.arguments.layout.rows[row] not in self._short_rows]

    @property
    def _short_rows(self) -> set[int]:
        scope = self._ragged_now.scope
        return scope.short_rows if scope else set()

    @property
    def _alone(self) -> dict[int, Any]:
        """The output of each row that is tried and that runs alone."""
        runs = {row: self.runs.alone(self.steady, row, self.choice) for row in self._rows}
        return {row: run.output for row, run in runs.items() if not run.error}


def _agree(run: Run, output: object, other: Run) -> bool:
    """Whether two runs have equal outputs and state, apart from the padding of ``output``."""
    ours, theirs = by_path((output, run.state)), by_path((other.output, other.state))
    return ours.keys() == theirs.keys() and all(is_same(ours[k], theirs[k]) for k in ours)

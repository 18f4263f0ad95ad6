"""The audit: run a batch, run its shortest row alone, and compare. It leaves no trace."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from robust_sb.compat.torch_internals import tree_leaves
from robust_sb.core.diagnosis import describe, is_out_of_memory
from robust_sb.ragged.arguments import Arguments, Choice
from robust_sb.ragged.comparison import Pair, Parting, first_parting, pairs
from robust_sb.ragged.joining import flattened
from robust_sb.ragged.notices import Notices
from robust_sb.ragged.tensor import plain
from robust_sb.ragged.trial import Mode, trials


@dataclass
class Finding:
    """What an audit found.

    Attributes
    ----------
    gap : float or None
        The largest relative difference. None if no output could be compared.
    row : int or None
        A row that differs from itself alone.
    obstacle : str or None
        Why there was nothing to compare, if that is more than bad luck with this batch.
    is_random : bool
        Whether the batch also differs from itself.
    mixes_rows : bool
        Whether the longest row differs too, which the padding cannot explain.
    relative : set of int
        The outputs, by number, that are relative lengths.
    """

    gap: float | None = None
    row: int | None = None
    choice: Choice | None = None
    obstacle: str | None = None
    is_random: bool = False
    mixes_rows: bool = False
    is_short: bool = False
    doubts: list[str] = field(default_factory=list)
    relative: set[int] = field(default_factory=set)

    @property
    def by_how_much(self) -> str:
        """Completes "a row differs from itself alone ..."."""
        return "in its length" if self.gap == float("inf") else f"by {self.gap:.2g}"


class Audit:
    """Compares one call of ``function`` with its rows alone. ``root`` holds its state.

    The ragged tensors among the arguments of a module's call enter an audited scope, and its first
    output must know its lengths. For a Brain, pass ``of_module=False``.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        root: Any,
        arguments: Arguments,
        mode: Mode = Mode.EVAL,
        of_module: bool = True,
    ) -> None:
        self.function, self.arguments, self.of_module = function, arguments, of_module
        self.trial = trials(root, mode)
        self.finding = Finding()
        self._spoils = True  # Whether the batch runs with junk in its padding.

    def run(self, rows: int = 2) -> Finding:
        """Try up to this many ``rows`` from the shortest up, or all if an operator has doubts."""
        finding = self.finding
        try:
            with self.trial():
                batched = self._run_batch()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            finding.obstacle = f"it raised {describe(error)[:200]}"
            return finding
        counts = self.arguments.counts
        order = sorted((row for row, n in enumerate(counts) if n), key=counts.__getitem__)
        padded = [row for row in order if counts[row] < self.arguments.size] or order
        padded = list({counts[row]: row for row in padded}.values())
        if not finding.doubts and len(padded) > rows:
            padded = [padded[i * len(padded) // rows] for i in range(rows)]
        outcome = None
        for choice in self.arguments.choices():
            found = list(self._compared(batched, choice, padded))
            if not found:
                continue
            differing = [row for row, own in found if self._differs(own)]
            longest = self._compared(batched, choice, order[-1:]) if differing else ()
            mixes_rows = any(self._differs(own) for _, own in longest)
            if outcome is None or not mixes_rows:
                outcome = choice, found, differing, mixes_rows
            if not mixes_rows:  # The longest row has confirmed how the arguments are dealt out.
                break
        if outcome is None:
            return finding
        finding.choice, found, differing, finding.mixes_rows = outcome
        finding.obstacle = None
        numbers = {id(leaf): number for number, leaf in enumerate(flattened(batched)[0])}
        compared = [pair for _, own in found for pair in own]
        finding.relative = {
            numbers.get(id(p.batched), -1) for p in compared if p.is_relative_lengths
        }
        finding.gap = max((p.gap for p in compared if not p.is_relative_lengths), default=None)
        if differing:
            finding.row, finding.is_random = differing[0], self._is_random()
        elif finding.doubts and self._spoils:  # An output that saturates may hide the junk.
            self._spoils = False
            return self.run(rows)
        return finding

    def parting(self) -> Parting:
        """Where the row that differs first does so."""
        row, choice = self.finding.row, self.finding.choice
        assert row is not None and choice is not None
        at = row, len(self.arguments), lambda pair: not pair.is_close
        return first_parting(self.trial, self._run_batch, partial(self._run_row, row, choice), at)

    def _run_batch(self) -> Any:
        if not self.of_module:
            args, kwargs = self.arguments.copy()
            return self.function(*args, **kwargs)
        with self.arguments.layout.scope.audited(Notices()) as scope:
            scope.is_tried = self._spoils
            args, kwargs = self.arguments.copy(scope, spoil=self._spoils)
            output = self.function(*args, **kwargs)
        self.finding.doubts, self.finding.is_short = list(scope.doubts or ()), scope.is_short
        return output

    def _run_row(self, row: int, choice: Choice) -> Any:
        args, kwargs = self.arguments.row(row, choice)
        return self.function(*args, **kwargs)

    def _compared(
        self, batched: Any, choice: Choice, rows: list[int]
    ) -> Iterator[tuple[int, list[Pair]]]:
        """Each row with its pairs of outputs. A row that raises when alone is left out."""
        for row in rows:
            try:
                with self.trial():
                    alone = self._run_row(row, choice)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.finding.obstacle = f"a row alone raised {describe(error)[:200]}"
                continue
            found = list(pairs(batched, alone, row, len(self.arguments)))
            first = next((leaf for leaf in tree_leaves(batched) if isinstance(leaf, Tensor)), None)
            if self.of_module and found and found[0].batched is first:
                found[0] = _knowing_its_lengths(found[0], row)
            yield row, found

    def _differs(self, own: list[Pair]) -> bool:
        return not all(pair.is_close or pair.is_relative_lengths for pair in own)

    def _is_random(self) -> bool:
        with self.trial():
            first, second = (tree_leaves(plain(self._run_batch())) for _ in range(2))
        both = [(a, b) for a, b in zip(first, second, strict=False) if isinstance(a, Tensor)]
        return not all(Pair(a, a if a.shape == b.shape else None, b).is_close for a, b in both)


def _knowing_its_lengths(pair: Pair, row: int) -> Pair:
    """Count the pair as differing if the batched output has padding that is not in its layout."""
    layout, shape = getattr(pair.batched, "row_layout", None), plain(pair.batched).shape
    if pair.own is None or pair.alone.dim() != len(shape) or not pair.alone.is_floating_point():
        return pair
    known = {axis.dim for axis in layout.axes} if layout else set()
    unknown = [
        dim for dim, size in enumerate(shape) if size != pair.alone.size(dim) and dim not in known
    ]
    is_whole = len(unknown) <= (not (layout and layout.batch))
    return pair if is_whole else pair._replace(own=None)

"""What an audit can find, the rung that follows from it, and when the next audit is due."""

import math
import threading
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.audit.arguments import Slicings
from robust_sb.audit.comparison import Axes, Path

FIRST_ROWS, LATER_ROWS = 8, 3  # How many lengths an audit tries alone.
ENOUGH_LENGTHS = 64  # Until this many have passed, a verdict that depends on them is asked again.

# Kept apart from the modules, so that no pickle holds it.
_RECORDS = WeakIdKeyDictionary()


class Rung(Enum):
    """How a padded call runs, from the best way down."""

    AS_IT_IS = "as it is"
    RAGGED = "batched"
    BY_ROW = "row by row"
    AS_STOCK = "on the padded batch"


@dataclass(frozen=True)
class Passed:
    """No padding reaches the output, and each row that can be compared is what it is alone."""

    axes: Mapping[Path, Axes] | None = None  # Of each output, if it passed on plain tensors.
    # The lines at which an operator's doubt proved harmless, each with whether the batch had rows
    # that were too short to try. The doubt may have been theirs.
    doubts: frozenset[tuple[str, bool]] = frozenset()
    depends_on_lengths: bool = False  # Other lengths may well give another verdict.
    caveat: str | None = None  # Why a row may still depend on its batch. Follows "The module".
    is_provisional: bool = False  # No padded row was long enough to run alone.


@dataclass(frozen=True)
class Failed:
    """The module is wrong on this rung, and ``reason`` says where. ``row`` differs from itself."""

    reason: str
    row: int | None = None
    advice: str = ""


@dataclass(frozen=True)
class NoVerdict:
    """Nothing could be shown, for this ``reason``. If provisional, another batch may show more."""

    reason: str
    is_provisional: bool = False


Verdict = Passed | Failed | NoVerdict


@dataclass(frozen=True)
class Split:
    """How a call runs row by row, or else the ``obstacle`` to that. Outputs go by number."""

    choice: Slicings = ()  # How the arguments are dealt out to the rows.
    batch_dims: tuple[int | None, ...] | None = None  # Each output's batch axis, if it has one.
    relative: frozenset[int] = frozenset()  # The outputs that are relative lengths.
    of_batch: frozenset[int] = frozenset()  # Those that only the whole batch gives, such as a loss.
    obstacle: str | None = None
    advice: str = ""  # How to remove the obstacle.
    has_effects: bool = False  # A call updates a statistic or talks to other processes.


def rung_for(verdict: Verdict, split: Split | None) -> Rung:
    """The one place that decides how a padded call runs. Only a pass allows the upper rungs."""
    if isinstance(verdict, Passed):
        return Rung.RAGGED if verdict.axes is None else Rung.AS_IT_IS
    return Rung.BY_ROW if split and not split.obstacle else Rung.AS_STOCK


@dataclass
class AuditState:
    """The audits of one kind of call: one method, in one mode, with arguments of one form."""

    verdict: Verdict | None = None
    split: Split | None = None
    may_run_as_it_is: bool = True
    needs_constants: bool = False  # See ``ragged/constants.py``.
    calls: int = 0
    lengths: set[int] = field(default_factory=set)  # Those of the padded rows that were tried.
    lock: Any = field(default_factory=threading.RLock)

    @property
    def rung(self) -> Rung:
        return Rung.RAGGED if self.verdict is None else rung_for(self.verdict, self.split)

    @property
    def is_provisional(self) -> bool:
        """Whether the next padded call is to be audited, since those so far showed too little."""
        return self.verdict is None or getattr(self.verdict, "is_provisional", False)

    def count_call(self, lengths: Collection[int]) -> bool:
        """Count a call whose padded rows have these ``lengths``, and say if an audit is due.

        One is at calls 1, 3, 9, 27 and so on, and for a length unlike those that were tried.
        """
        self.calls += 1
        if isinstance(self.verdict, Failed):
            return False
        if self.is_provisional or 3**40 % self.calls == 0:
            return True
        new = set(lengths) - self.lengths
        return isinstance(self.verdict, Passed) and any(self._is_unlike(n, ()) for n in new)

    def lengths_to_try(self, lengths: Collection[int]) -> list[int]:
        """A spread of these ``lengths`` from the shortest up, and each that is unlike the rest."""
        known, most = sorted(set(lengths)), LATER_ROWS if self.verdict else FIRST_ROWS
        chosen = {known[i * len(known) // most] for i in range(most if known else 0)}
        for length in set(known) - self.lengths:
            if self._is_unlike(length, chosen):
                chosen.add(length)
        return sorted(chosen)

    def _is_unlike(self, length: int, chosen: Collection[int]) -> bool:
        tried = [*self.lengths, *chosen]
        is_open = isinstance(self.verdict, Passed) and self.verdict.depends_on_lengths
        if not tried or (is_open and len(tried) < ENOUGH_LENGTHS) or 2 * length <= min(tried):
            return True
        # If the lengths so far all leave one remainder by some stride, does this leave another?
        stride = math.gcd(*(other - tried[0] for other in tried))
        return math.gcd(stride, length - tried[0]) != stride


@dataclass
class Record:
    """All that is known of one module. A suspect is audited also inside another's audited call."""

    is_suspect: bool = False
    audits: dict[tuple[str, Hashable], AuditState] = field(default_factory=dict)
    # For each argument that may hold lengths, what each try found for their time and batch axes.
    time_axes: dict[Hashable, list[tuple[int, int] | None]] = field(default_factory=dict)
    extensions: dict[Hashable, Any] = field(default_factory=dict)  # For input that is too short.
    least_finite: float = math.inf  # The fewest values in a row that have given no NaN.

    @property
    def rung(self) -> Rung:
        """The lowest rung on which its ``forward`` runs. Running as it is counts as batched."""
        audits = (state for (method, _), state in self.audits.items() if method == "forward")
        found = [state.rung for state in audits if not state.is_provisional]
        return max([Rung.RAGGED, *found], key=list(Rung).index)


def record_of(module: object) -> Record:
    """A module's record. ``DataParallel``'s replicas share their original's."""
    original = getattr(module, "__dict__", {}).get("_original")
    module = module if original is None else original
    if (record := _RECORDS.get(module)) is None:
        record = _RECORDS.setdefault(module, Record(isinstance(module, torch.jit.ScriptModule)))
    return record


def share_record(module: object, clone: Any) -> None:
    """Have a copy of ``module`` run on the same rungs."""
    _RECORDS[clone] = record_of(module)

"""What the audits of a module have found, and when the next is due."""

import math
import threading
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.audit.verdict import Failed, Passed, Rung, Split, Verdict, rung_for

FIRST_ROWS, LATER_ROWS = 8, 3  # How many lengths an audit tries alone.
ENOUGH_LENGTHS = 64  # Until this many have passed, a verdict that depends on them is asked again.

# Kept apart from the modules, so that no pickle holds it.
_RECORDS = WeakIdKeyDictionary()


@dataclass
class Watch:
    """The audits of one kind of call: one method, in one mode, with arguments of one form."""

    verdict: Verdict | None = None
    split: Split | None = None
    may_run_as_it_is: bool = True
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
    watches: dict[tuple[str, Hashable], Watch] = field(default_factory=dict)
    # For each argument that may hold lengths, what each try found for their time and batch axes.
    time_axes: dict[Hashable, list[tuple[int, int] | None]] = field(default_factory=dict)

    @property
    def rung(self) -> Rung:
        """The lowest rung on which its ``forward`` runs. Running as it is counts as batched."""
        found = [watch.rung for (method, _), watch in self.watches.items() if method == "forward"]
        return max([Rung.RAGGED, *found], key=list(Rung).index)


def record_of(module: Any) -> Record:
    """A module's record. ``DataParallel``'s replicas share their original's."""
    original = getattr(module, "__dict__", {}).get("_original")
    module = module if original is None else original
    if (record := _RECORDS.get(module)) is None:
        record = _RECORDS.setdefault(module, Record(isinstance(module, torch.jit.ScriptModule)))
    return record


def share_record(module: Any, twin: Any) -> None:
    """Have a copy of ``module`` run on the same rungs."""
    _RECORDS[twin] = record_of(module)

"""What the audits of one module have found so far, and when the next is due."""

import threading
from enum import Enum
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.ragged.statistics import holds_batch_statistics

# Kept apart from the modules, so that no trial puts it back and no pickle holds it.
_WATCHES = WeakIdKeyDictionary()


class Rung(Enum):
    """How the call of a module that has no class of ours runs."""

    RAGGED = "batched"
    BY_ROW = "row by row"
    AS_STOCK = "on the padded batch"


class Watch:
    """What the audits have found out about one module's method.

    Attributes
    ----------
    cause : str or None
        Why the module cannot take a ragged tensor.
    obstacle : str or None
        Why it cannot run row by row either.
    unaudited : str or None
        Why the last audit had nothing to compare.
    """

    def __init__(self, cause: str | None = None) -> None:
        self.lock = threading.RLock()
        self.cause = cause
        self.obstacle: str | None = None
        self.unaudited: str | None = None
        self.calls, self.shortest = 0, 0
        self.mixes_rows = self.mixes_rows_in_training = self.is_random_in_training = False
        self.is_never_finite = False  # Whether a longer input has failed to mend such an output.
        self.is_silent: bool | None = None  # Whether it makes no collective call.
        self.cleared: set[str] = set()  # The doubts that an audit has found to be harmless.
        self.relative: set[int] = set()
        self.choices: dict[Any, Any] = {}
        self.clues: dict[Any, Any] = {}
        self.time_dims: dict[Any, Any] = {}

    def is_due(self, counts: list[int]) -> bool:
        """Count a padded call. Audits come at calls 1, 3, 9, 27 and so on, and for a short row."""
        self.calls += 1
        shortest = min(filter(None, counts), default=0)
        is_due = self.is_scheduled or 0 < 2 * shortest <= self.shortest
        if is_due and shortest:
            self.shortest = min(shortest, self.shortest or shortest)
        return is_due

    @property
    def is_scheduled(self) -> bool:
        """Whether the number of padded calls is a power of 3."""
        return self.calls > 0 and 3**40 % self.calls == 0

    @property
    def rows_to_try(self) -> int:
        """Some code is wrong only at some lengths, so the first audit tries more of them."""
        return 8 if self.calls <= 1 else 3

    def hindrance(self, module: Any) -> str | None:
        """Why ``module`` cannot run row by row in its present mode."""
        is_mixing = self.mixes_rows_in_training and getattr(module, "training", False)
        if is_mixing or holds_batch_statistics(module):
            return "it takes statistics across the rows"
        return self.obstacle

    def rung(self, module: Any) -> Rung:
        """The one place that decides how a padded call runs."""
        if self.cause is None:
            return Rung.RAGGED
        return Rung.AS_STOCK if self.hindrance(module) else Rung.BY_ROW


def watch_of(module: Any, method: str = "forward") -> Watch:
    """The watch on a module's method. ``DataParallel``'s replicas share their original's."""
    original = getattr(module, "__dict__", {}).get("_original")
    watches = _WATCHES.setdefault(module if original is None else original, {})
    if method not in watches:
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        watches.setdefault(method, Watch("TorchScript takes no lengths" if is_scripted else None))
    return watches[method]

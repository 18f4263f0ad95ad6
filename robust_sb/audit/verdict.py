"""What an audit can find, and the rung that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from robust_sb.audit.arguments import Choice
from robust_sb.audit.comparison import Path
from robust_sb.audit.outputs import Axes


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
    doubts: frozenset[str] = frozenset()  # The lines at which an operator's doubt proved harmless.
    depends_on_lengths: bool = False  # Other lengths may well give another verdict.
    caveat: str | None = None  # Why a row may still depend on its batch. Follows "The module".
    is_provisional: bool = False  # No padded row was long enough to run alone.


@dataclass(frozen=True)
class Failed:
    """The module is wrong on this rung, and ``reason`` says where. ``row`` differs from itself."""

    reason: str
    row: int | None = None


@dataclass(frozen=True)
class NoVerdict:
    """Nothing could be shown, for this ``reason``. If provisional, another batch may show more."""

    reason: str
    is_provisional: bool = False


Verdict = Passed | Failed | NoVerdict


@dataclass(frozen=True)
class Split:
    """How a call runs row by row, or else the ``obstacle`` to that. Outputs go by number."""

    choice: Choice = ()  # How the arguments are dealt out to the rows.
    batch_dims: tuple[int | None, ...] | None = None  # Each output's batch axis, if it has one.
    relative: frozenset[int] = frozenset()  # The outputs that are relative lengths.
    of_batch: frozenset[int] = frozenset()  # Those that only the whole batch gives, such as a loss.
    obstacle: str | None = None
    has_effects: bool = False  # A call updates a statistic or talks to other processes.


def rung_for(verdict: Verdict, split: Split | None) -> Rung:
    """The one place that decides how a padded call runs. Only a pass allows the upper rungs."""
    if isinstance(verdict, Passed):
        return Rung.RAGGED if verdict.axes is None else Rung.AS_IT_IS
    return Rung.BY_ROW if split and not split.obstacle else Rung.AS_STOCK

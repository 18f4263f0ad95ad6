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
    """No padding reaches the output, and each row that can be compared is what it is alone.

    Attributes
    ----------
    axes : mapping or None
        If the module passed on plain tensors, where each of its outputs has rows and frames.
    doubts : frozenset of str
        The lines at which an operator had a doubt that proved harmless.
    depends_on_lengths : bool
        Whether other lengths may well give another verdict.
    caveat : str or None
        Why a row's result may still depend on its batch. Completes "The module ...".
    is_provisional : bool
        Whether all padded rows were too short to run alone, so the next batch is audited too.
    """

    axes: Mapping[Path, Axes] | None = None
    doubts: frozenset[str] = frozenset()
    depends_on_lengths: bool = False
    caveat: str | None = None
    is_provisional: bool = False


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
    """How a call runs row by row, or else the ``obstacle`` to that.

    Attributes
    ----------
    choice : Choice
        How the arguments are dealt out to the rows.
    batch_dims : tuple or None
        Each output's batch axis, or None for an output that all rows share.
    relative : frozenset of int
        The outputs, by number, that are relative lengths.
    has_effects : bool
        Whether a call updates a statistic or talks to other processes, so it cannot be repeated.
    """

    choice: Choice = ()
    batch_dims: tuple[int | None, ...] | None = None
    relative: frozenset[int] = frozenset()
    obstacle: str | None = None
    has_effects: bool = False


def rung_for(verdict: Verdict, split: Split | None) -> Rung:
    """The one place that decides how a padded call runs. Only a pass allows the upper rungs."""
    if isinstance(verdict, Passed):
        return Rung.RAGGED if verdict.axes is None else Rung.AS_IT_IS
    return Rung.BY_ROW if split and not split.obstacle else Rung.AS_STOCK

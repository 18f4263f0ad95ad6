"""When a CTC alignment exists."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any


def frames_needed(tokens: Sequence[Any]) -> int:
    """The fewest frames that CTC can align with ``tokens``: one each, and a blank between repeats.

    >>> frames_needed("hello")
    6
    """
    return len(tokens) + sum(bool(a == b) for a, b in pairwise(tokens))

"""What ``x.size(1)`` gives for a ragged axis: the padded size, which also knows each row's own.

It is an ``int`` like any other, so code that masks by itself keeps working. Where it is used as a
size, as in ``y[:, : x.size(1)]`` or ``lengths * x.size(1)``, each row gets its own value.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from robust_sb.ragged.notices import Scope, is_inner

_FAR = 10**6


class PaddedSize(int):
    """A padded size that also knows each row's own: ``counts``, for the ``rows`` of a layout."""

    counts: Sequence[int]
    rows: tuple[int, ...]
    scope: Scope
    is_remainder = False
    slope = 1.0  # How much it grows for one more frame.

    @staticmethod
    def of(size: int, counts: Sequence[int], rows: tuple[int, ...], scope: Scope) -> "PaddedSize":
        made = PaddedSize(size)
        made.counts, made.rows, made.scope = counts, rows, scope
        return made

    @property
    def is_padded(self) -> bool:
        return any(count != int(self) for count in self.counts)

    @property
    def is_a_part(self) -> bool:
        """Whether it is a part of each row, as ``size // 2`` is and ``size - 1`` is not."""
        return self.is_padded and 0 < abs(self.slope) < 1

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def __bool__(self) -> bool:
        return self._compare(operator.ne, 0)

    def __neg__(self) -> Any:
        return self._combine(lambda size, _: -size, 0)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    __hash__ = int.__hash__

    def _combine(self, function: Callable[[int, int], int], other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        value = function(int(self), int(other))
        try:
            counts = list(map(function, self.counts, for_rows(other, self.rows)))
        except ZeroDivisionError:  # An empty row.
            return value
        result = PaddedSize.of(value, counts, self.rows, self.scope)
        result.is_remainder = self.is_remainder or function is operator.mod
        far = [int(n) + round(getattr(n, "slope", 0) * _FAR) for n in (self, other)]
        result.slope = round((function(*far) - value) / _FAR, 2)
        return result

    def _compare(self, function: Callable[[int, int], bool], other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        result = function(int(self), int(other))
        # A plain number that equals this one is the padded size of a tensor with no lengths.
        if isinstance(other, PaddedSize) or self.is_remainder or int(self) != other:
            pairs = zip(self.counts, for_rows(other, self.rows), strict=True)
            is_split = any(function(count, limit) != result for count, limit in pairs)
            if is_split and not is_inner(sys._getframe(2)):  # torch only checks its arguments.
                self.scope.doubt("a branch on the padded size would go the other way for some rows")
        return result


def for_rows(value: Any, rows: tuple[int, ...]) -> Sequence[Any]:
    """What ``value`` would be for each of ``rows`` alone."""
    if isinstance(value, PaddedSize):
        if value.rows == rows:
            return value.counts
        known = dict(zip(value.rows, value.counts, strict=True))
        if len(set(known.items())) == len(set(zip(value.rows, value.counts, strict=True))):
            return [known.get(row, int(value)) for row in rows]
        value = int(value)
    return [value] * len(rows)


def _add_operators() -> None:
    def method(way: Any, function: Any) -> Any:
        return lambda self, other: way(self, function, other)

    def reflected(function: Any) -> Any:
        return lambda size, other: function(other, size)

    for name in ("add", "sub", "mul", "floordiv", "mod"):
        function = getattr(operator, name)
        setattr(PaddedSize, f"__{name}__", method(PaddedSize._combine, function))
        setattr(PaddedSize, f"__r{name}__", method(PaddedSize._combine, reflected(function)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(PaddedSize, f"__{name}__", method(PaddedSize._compare, getattr(operator, name)))


_add_operators()

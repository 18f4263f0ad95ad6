"""What ``x.size(1)`` gives for a ragged axis: the padded size, which also knows each row's own.

It is an ``int`` like any other, so code that masks by itself keeps working. Where it is used as a
size, as in ``y[:, : x.size(1)]`` or ``lengths * x.size(1)``, each row gets its own value. That
holds through arithmetic, true division and rounding.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from robust_sb.ragged.notices import Scope, is_inner

_FAR = 10**9
_KEEP_THE_SIZE = "Arithmetic and math.ceil keep each row's size, which int() and float() do not."
_DO_NOT_BRANCH = "Compute in place of the branch: for example, always pad by `-size % multiple`."


class _Source:
    """One reading of a shape. Once a cache has handed it to another batch, its counts are stale."""

    is_stale = False


class Padded:
    """A number that comes from a padded size. ``counts`` has its value for each of ``rows``."""

    kind: ClassVar[Any]
    own: Sequence[Any]
    rows: tuple[int, ...]
    scope: Scope
    source: _Source
    far: float  # Its value if the batch had ``_FAR`` more frames.
    is_key = False  # It has been hashed.

    @property
    def number(self) -> Any:
        """The plain ``int`` or ``float``."""
        return self.kind.conjugate(self)

    @property
    def counts(self) -> Sequence[Any]:
        return [self.number] * len(self.own) if self.source.is_stale else self.own

    @property
    def is_padded(self) -> bool:
        return self.counts.count(self.number) < len(self.own)

    @property
    def is_a_part(self) -> bool:
        """Whether it is a part of each row, as ``size // 2`` is and ``size - 1`` is not."""
        return 0.005 < abs(self.far - self.number) / _FAR < 0.995

    def __reduce__(self) -> Any:
        return self.kind, (self.number,)

    def __hash__(self) -> int:
        self.is_key = True
        return hash(self.number)

    def __bool__(self) -> bool:
        return self._compare(operator.ne, 0)

    def __int__(self) -> int:
        return int(self._plainly("int"))

    def __float__(self) -> float:
        return float(self._plainly("float"))

    def __round__(self, digits: Any = None, /) -> Any:
        return self._combine(lambda size, _: round(size, digits), 0)

    def __divmod__(self, other: object) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def _plainly(self, kind: str) -> Any:
        if self.scope.is_audited and not is_inner(sys._getframe(2)) and self.is_padded:
            self.scope.hint(f"the padded size becomes a plain {kind}", _KEEP_THE_SIZE)
        return self.number

    def _combine(self, function: Callable[[Any, Any], Any], other: object) -> Any:
        if not isinstance(other := _builtin(other), int | float):
            return NotImplemented
        value = function(self.number, getattr(other, "number", other))
        try:
            counts = list(map(function, self.counts, for_rows(other, self.rows)))
            far = function(self.far, getattr(other, "far", other))
        except (ArithmeticError, ValueError):  # An empty row.
            return value
        made: Any = (PaddedSize if isinstance(value, int) else PaddedRatio)(value)
        made.own, made.far = counts, far
        made.rows, made.scope, made.source = self.rows, self.scope, self.source
        return made

    def _compare(self, function: Callable[[Any, Any], bool], other: object) -> Any:
        if not isinstance(other := _builtin(other), int | float):
            return NotImplemented
        number = getattr(other, "number", other)
        result = function(self.number, number)
        if function is operator.eq and self.is_key and getattr(other, "is_key", False):
            # A cache, such as that of einops, is about to answer with what it made of `self`.
            self.source.is_stale |= result and self.counts != other.counts  # type: ignore[union-attr]
            return result
        is_remainder = abs(self.far - self.number) < _FAR / 10**4
        # A plain number that equals this one is the padded size of a tensor with no lengths.
        if isinstance(other, Padded) or is_remainder or self.number != number:
            pairs = zip(self.counts, for_rows(other, self.rows), strict=True)
            is_split = any(function(count, limit) != result for count, limit in pairs)
            is_reported = self.kind is int or self.scope.is_audited  # A recipe compares durations.
            if is_split and is_reported and not is_inner(sys._getframe(2)):  # torch only checks.
                reason = "a branch on the padded size would go the other way for some rows"
                self.scope.doubt(reason, advice := _DO_NOT_BRANCH if is_remainder else "")
                self.scope.hint(reason, advice)
        return result


class PaddedSize(Padded, int):
    """A padded size, or a whole number that was made of one."""

    kind = int

    @staticmethod
    def of(size: int, counts: Sequence[int], rows: tuple[int, ...], scope: Scope) -> "PaddedSize":
        made = PaddedSize(size)
        made.own, made.far = counts, size + _FAR
        made.rows, made.scope, made.source = rows, scope, _Source()
        return made


class PaddedRatio(Padded, float):
    """Such as ``size / hop``, on its way to being rounded. Operators take it for a plain float."""

    kind = float


def for_rows(value: object, rows: tuple[int, ...]) -> Sequence[Any]:
    """What ``value`` would be for each of ``rows`` alone."""
    if isinstance(value, Padded):
        if value.rows == rows:
            return value.counts
        known = dict(zip(value.rows, value.counts, strict=True))
        if len(set(known.items())) == len(set(zip(value.rows, value.counts, strict=True))):
            return [known.get(row, value.number) for row in rows]
        value = value.number
    return [value] * len(rows)


def _builtin(value: object) -> Any:
    """A hop is often NumPy's, from ``np.prod(strides)``."""
    return value.item() if isinstance(value, np.number) else value


def _add_operators() -> None:
    def method(way: Any, function: Callable[..., Any]) -> Any:
        return lambda self, other=0: way(self, function, other)

    def reflected(function: Callable[..., Any]) -> Any:
        return lambda size, other: function(other, size)

    def unary(function: Callable[..., Any]) -> Any:
        return lambda size, _: function(size)

    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod"):
        function = getattr(operator, name)
        setattr(Padded, f"__{name}__", method(Padded._combine, function))
        setattr(Padded, f"__r{name}__", method(Padded._combine, reflected(function)))
    for name in ("lshift", "rshift"):
        setattr(PaddedSize, f"__{name}__", method(Padded._combine, getattr(operator, name)))
    for function in (operator.neg, operator.abs, math.ceil, math.floor, math.trunc):
        setattr(Padded, f"__{function.__name__}__", method(Padded._combine, unary(function)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Padded, f"__{name}__", method(Padded._compare, getattr(operator, name)))


_add_operators()

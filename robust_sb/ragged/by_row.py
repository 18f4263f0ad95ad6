"""Run a whole call on one row after another. This is exact by construction."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from robust_sb.compat.torch_internals import is_recomputation_over, tree_map
from robust_sb.core.diagnosis import (
    NotFiniteError,
    first_true,
    is_finite,
    is_out_of_memory,
    is_too_short,
)
from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.ragged.arguments import Arguments, Choice
from robust_sb.ragged.joining import Clues, joined
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import UNOWNED, InexactError, Scope, lengths_are_moot
from robust_sb.ragged.tensor import mark, plain
from robust_sb.ragged.trial import Mode, trial

MAX_EXTENDED = 1 << 15


class ByRow:
    """Runs ``function``, whose state ``root`` holds.

    Input that is too short for it is extended with zeros to the least that runs, which
    ``extended`` then holds. Given the ``most`` to which it may be extended, any error counts as too
    short, and so does an output that is not finite.
    """

    def __init__(self, function: Callable[..., Any], root: Any = None, most: int = 0) -> None:
        self.function, self.root, self.most = function, root, most
        self.extended: int | None = None

    def run(self, arguments: Arguments, choice: Choice, clues: Clues | None = None) -> Any:
        """The rows' results as one ragged batch. Empty rows are not run, and get zeros."""

        def call(row: int, size: int) -> Any:
            args, kwargs = arguments.row(row, choice, size)
            return self.function(*args, **kwargs)

        dim = next((axis.dim for axis in arguments.layout.times), 1)
        is_any = any(arguments.counts)
        results = [
            self._at_any_length(partial(call, row), count, dim, arguments.size)
            if count or not is_any
            else None
            for row, count in enumerate(arguments.counts)
        ]
        return joined(results, arguments.layout, clues or Clues())

    def on_frames(self, x: Tensor, frames: Frames) -> Any:
        """For a function of one plain tensor, and a plain result."""
        if frames.are_all(x.size(frames.dim)):
            return self.on_whole(x, frames.dim)
        arguments = Arguments((mark(x, Layout.of(x, frames, Scope(UNOWNED))),), {})
        return plain(self.run(arguments, next(arguments.choices())))

    def on_whole(self, x: Tensor, dim: int) -> Any:
        """For a batch with no padding, which stays together."""

        def call(size: int) -> Any:
            return self.function(extend(x, dim, size) if size else x)

        return self._at_any_length(call, x.size(dim), dim, 0)

    def _at_any_length(self, call: Callable[[int], Any], count: int, dim: int, padded: int) -> Any:
        if self.most:
            call = partial(_finite, call)

        def runs(size: int) -> bool:
            try:
                with trial(self.root, Mode.AS_IT_IS):
                    call(size)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return False
            return True

        with lengths_are_moot():
            try:
                return call(0)
            except Exception as error:
                # Libraries word it in many ways, so any error counts that less padding mends.
                limit = self.most or (MAX_EXTENDED if is_too_short(error) else padded - 1)
                if isinstance(error, InexactError) or is_recomputation_over(error):
                    raise
                enough = count
                while enough < limit and not runs(enough := min(2 * enough + 1, limit)):
                    pass
                if enough <= count or (enough == limit and not runs(limit)):
                    raise
            self.extended = size = first_true(runs, enough, count)
            output = call(size)

        def trimmed(y: Any) -> Any:
            """If an output is as long as the extended input, cut it to the row's real length."""
            is_as_long = isinstance(y, Tensor) and y.dim() > dim and y.size(dim) == size
            return y.narrow(dim, 0, count) if is_as_long else y

        return tree_map(trimmed, output)


def _finite(call: Callable[[int], Any], size: int) -> Any:
    if not is_finite(output := call(size)):
        raise NotFiniteError("Its output is not finite.")
    return output

"""The row loop: run a whole call on one row after another. This is exact by construction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from robust_sb.audit.arguments import Arguments, Slicings
from robust_sb.audit.short import MAX_SAMPLES, CallAt, Extension, limit_for
from robust_sb.audit.trial import must_propagate
from robust_sb.core.context import extending
from robust_sb.core.diagnosis import is_too_short
from robust_sb.core.frames import Frames
from robust_sb.core.indices import checking_indices
from robust_sb.core.padding import extend
from robust_sb.ragged.joining import joined
from robust_sb.ragged.notices import Site, suppress_length_warnings
from robust_sb.ragged.relative import with_frames
from robust_sb.ragged.tensor import layout_of, plain


class ByRow:
    """Runs ``function`` on single rows.

    Input that is too short for it is extended with zeros to the least that runs, which
    ``extended`` then holds.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.extended: Extension | None = None

    def each(self, arguments: Arguments, choice: Slicings = ()) -> list[Any]:
        """The result of each row. Empty rows are not run, and have None."""
        dim = next((axis.dim for axis in arguments.layout.times), 1)
        x = next((x for x in arguments.leaves if layout_of(x) is arguments.layout), None)
        limit = MAX_SAMPLES if x is None or x.dim() <= dim else limit_for(plain(x), dim)
        run, is_any = partial(self._run, dim, limit, arguments.size), any(arguments.counts)
        with checking_indices(*arguments.leaves):
            return [
                run(partial(arguments.row, row, choice), count) if count or not is_any else None
                for row, count in enumerate(arguments.counts)
            ]

    def run(
        self, arguments: Arguments, choice: Slicings = (), dims: Sequence[int | None] | None = None
    ) -> Any:
        """The results as one ragged batch, along the batch ``dims`` or else axis 0."""
        return joined(self.each(arguments, choice), arguments.layout, dims)

    def on_frames(self, x: Tensor, frames: Frames) -> Any:
        """For a function of one plain tensor, and a plain result."""
        if frames.are_all(x.size(frames.dim)):
            return self.on_whole(x, frames.dim)
        return plain(self.run(Arguments((with_frames(x, frames),), {})))

    def on_whole(self, x: Tensor, dim: int) -> Any:
        """For a batch with no padding, which stays together."""
        limit = limit_for(x, dim)
        return self._run(dim, limit, 0, lambda size: ((extend(x, dim, size),), {}), x.size(dim))

    def warn_if_extended(self, site: Site, module: object) -> None:
        if self.extended:
            self.extended.warn(site, module)

    def _run(self, dim: int, limit: int, padded: int, call_at: CallAt, count: int) -> Any:
        with suppress_length_warnings(), extending():
            try:
                args, kwargs = call_at(0)
                return self.function(*args, **kwargs)
            except Exception as error:
                if must_propagate(error):
                    raise
                # Libraries word it in many ways, so any error counts that less padding mends.
                limit = max(limit * is_too_short(error), padded - 1)
                found = self.extended  # A search takes a dozen trials, so other rows share it.
                if not (found and found.size > count and is_too_short(error)):
                    found = Extension.find(self.function, call_at, dim, count, limit)
                if not found:
                    raise
            self.extended = found
            return found.run(self.function, call_at, count)

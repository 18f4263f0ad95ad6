"""The row loop: run a whole call on one row after another. This is exact by construction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from robust_sb.audit.arguments import Arguments, Choice
from robust_sb.audit.trial import Mode, UncopyableError, must_pass, trial
from robust_sb.compat.torch_internals import tree_map
from robust_sb.core.diagnosis import NotFiniteError, first_true, is_finite, is_too_short
from robust_sb.core.frames import Frames
from robust_sb.core.indices import checking_indices
from robust_sb.core.padding import extend
from robust_sb.ragged.given import Call
from robust_sb.ragged.joining import joined
from robust_sb.ragged.notices import Site, lengths_are_moot
from robust_sb.ragged.relative import with_frames
from robust_sb.ragged.tensor import plain

MAX_EXTENDED = 1 << 15


class ByRow:
    """Runs ``function`` on single rows.

    Input that is too short for it is extended with zeros to the least that runs, which
    ``extended`` then holds. Given the ``most`` to which it may be extended, any error counts as too
    short, and so does an output that is not finite.
    """

    def __init__(self, function: Callable[..., Any], most: int = 0) -> None:
        self.function, self.most = partial(_finite, function) if most else function, most
        self.extended: int | None = None

    def each(self, arguments: Arguments, choice: Choice = ()) -> list[Any]:
        """The result of each row. Empty rows are not run, and have None."""
        dim = next((axis.dim for axis in arguments.layout.times), 1)
        is_any = any(arguments.counts)
        with checking_indices(*arguments.leaves):
            return [
                self._at_any_length(partial(arguments.row, row, choice), count, dim, arguments.size)
                if count or not is_any
                else None
                for row, count in enumerate(arguments.counts)
            ]

    def run(
        self, arguments: Arguments, choice: Choice = (), dims: Sequence[int | None] | None = None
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
        return self._at_any_length(lambda size: ((extend(x, dim, size),), {}), x.size(dim), dim, 0)

    def say_if_extended(self, site: Site, module: Any) -> None:
        """Tell the user, once for each model, that ``module`` has had its input extended."""
        if self.extended:
            message = f"needs {self.extended} frames or samples, and extends fewer with zeros."
            site.say("fallback", f"{site.label(module)} {message}")

    def _runs(self, call: Call) -> bool:
        try:
            try:
                with trial(self.function, call, Mode.CURRENT, in_fp32=False) as twin:
                    twin.call()
            except UncopyableError:  # The call raises on stock, so there is no result to spoil.
                self.function(*call[0], **call[1])
        except Exception as error:
            if must_pass(error):
                raise
            return False
        return True

    def _at_any_length(
        self, call_at: Callable[[int], Call], count: int, dim: int, padded: int
    ) -> Any:
        def runs(size: int) -> bool:
            return self._runs(call_at(size))

        with lengths_are_moot():
            try:
                args, kwargs = call_at(0)
                return self.function(*args, **kwargs)
            except Exception as error:
                # Libraries word it in many ways, so any error counts that less padding mends.
                limit = self.most or (MAX_EXTENDED if is_too_short(error) else padded - 1)
                if must_pass(error):
                    raise
                enough = count
                while enough < limit and not runs(enough := min(2 * enough + 1, limit)):
                    pass
                if enough <= count or (enough == limit and not runs(limit)):
                    raise
            self.extended = size = first_true(runs, enough, count)
            args, kwargs = call_at(size)
            output = self.function(*args, **kwargs)

        def trimmed(y: Any) -> Any:
            """If an output is as long as the extended input, cut it to the row's real length."""
            is_as_long = isinstance(y, Tensor) and y.dim() > dim and y.size(dim) == size
            return y.narrow(dim, 0, count) if is_as_long else y

        return tree_map(trimmed, output)


def _finite(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_finite(output := function(*args, **kwargs)):
        raise NotFiniteError("Its output is not finite.")
    return output

"""How the rows' results fit together, as the function shows on the padded batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import Tensor

from robust_sb.ragged.arguments import Arguments
from robust_sb.ragged.joining import SQUEEZED, Clues, NotByRowError, flattened
from robust_sb.ragged.trial import Mode, trial


class StockClues(Clues):
    """Finds the batch axes by running ``function`` on the padded batch. ``known`` caches them."""

    def __init__(
        self, function: Callable[..., Any], root: Any, arguments: Arguments, known: dict[Any, Any]
    ) -> None:
        self.function, self.root, self.arguments, self.known = function, root, arguments, known

    def batch_dim(self, number: int, parts: Sequence[Tensor]) -> int | None:
        rank, rows = parts[0].dim(), len(self.arguments)
        dims = tuple(dim for dim in range(rank) if all(part.size(dim) == 1 for part in parts))
        if dims == (0,) or rows == 1:
            return dims[0] if dims else None
        if (key := (number, dims, rank)) not in self.known:
            y = self._output(number)
            shape = (rows, *parts[0].shape[1:])[:rank] if y is None else y.shape
            found = [dim for dim in dims if len(shape) == rank and shape[dim] == rows]
            found += [SQUEEZED] if len(shape) == rank + 1 and shape[0] == rows else []
            if not found and rank and (number == 0 or len(shape) != rank):
                raise NotByRowError("its output has no axis for the rows")
            self.known[key] = found[0] if found else None
        return self.known[key]

    def is_sum(self, number: int, mean: Tensor) -> bool:
        rows = len(self.arguments)
        y = self._output(number) if number not in self.known and rows > 1 else None
        if y is not None and y.dim() == 0:
            self.known[number] = bool(y.abs() > mean.abs() * rows**0.5)
        return self.known.get(number, False)

    def _output(self, number: int) -> Tensor | None:
        y = self._outputs[number] if number < len(self._outputs) else None
        return y if isinstance(y, Tensor) else None

    @cached_property
    def _outputs(self) -> list[Any]:
        with trial(self.root, Mode.AS_IT_IS), suppress(Exception):
            args, kwargs = self.arguments.copy(spoil=True)
            return flattened(self.function(*args, **kwargs))[0]
        return []

"""A tensor that carries its lengths through a recipe's own code, from one module to the next.

A ``Carrier`` is another name for a plain tensor, plus a ``Cargo``. Every operator runs on the plain
tensor, and the cargo then says what the result carries. No carrier enters a module of ours.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import own_history


class Cargo:
    """What a ``Carrier`` knows about its tensor."""

    def apply(self, operation: "Operation") -> Any:
        """Run an operator of which an argument has this cargo, and mark what it returns."""
        raise NotImplementedError


class Operation:
    """One call of a torch function, with the plain tensors in place of its ``carriers``."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.given = function, args
        self.carriers: list[Carrier] = []
        self.args, self.kwargs = plain(args, self.carriers), plain(kwargs or {}, self.carriers)
        name = getattr(function, "__name__", "")
        self.name = getattr(function, "__self__", function).__name__ if name == "__get__" else name

    def run(self) -> Any:
        """The result on plain tensors."""
        return self.function(*self.args, **self.kwargs)


class Carrier(Tensor):
    """See the module. ``mark`` makes one, and ``plain`` takes the mark off."""

    tensor: Tensor
    cargo: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs)
        if not operation.carriers:  # They are inside a container that `plain` does not open.
            return super().__torch_function__(func, (cls,), args, kwargs)
        first = max(operation.carriers, key=lambda carrier: carrier.cargo.rank)
        return first.cargo.apply(operation)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return mark(self.tensor.__deepcopy__(memo), self.cargo)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.tensor)


def mark(x: Tensor, cargo: Cargo | None) -> Tensor:
    """``x`` under another name, with ``cargo``."""
    if cargo is None or x.layout != torch.strided:
        return x
    carrier: Any = x.view_as(x)
    carrier.__class__ = _carrier_of(carrier.__class__)
    carrier.tensor, carrier.cargo = x, cargo
    return carrier


def plain(value: Any, found: list[Carrier] | None = None) -> Any:
    """``value`` with a plain tensor for each carrier in it, which is added to ``found``."""
    if isinstance(value, Carrier):
        if found is not None:
            found.append(value)
        if value.tensor.requires_grad or not torch.is_grad_enabled():
            return value.tensor
        return own_history(value, value.tensor)
    if isinstance(value, tuple | list):
        items = [plain(item, found) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return rebuilt(value, items)
    if type(value) is dict:
        return {key: plain(item, found) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step), found))
    return value


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple like ``sequence``, of ``items``."""
    return getattr(sequence, "_make", type(sequence))(items)


@cache
def _carrier_of(kind: type) -> type:
    """Tensors of other backends are subclasses already, and must stay so."""
    return Carrier if kind is Tensor else type(Carrier.__name__, (Carrier, kind), {})

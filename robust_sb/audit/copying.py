"""A copy of a call and of the modules that it reaches, on which anything may be tried."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from robust_sb.compat.torch_internals import hooks_without_observers, lazy_clone
from robust_sb.core.diagnosis import brief, is_out_of_memory
from robust_sb.core.reach import GENERATORS, reachable
from robust_sb.ragged.signatures import Call
from robust_sb.ragged.tensor import Ragged, mark, plain

_FOLLOWED = (Module, Tensor, FunctionType, MethodType, partial)  # Out of a function's closure.


class UncopyableError(RuntimeError):
    """A module holds something that ``deepcopy`` refuses, such as a lock or an open file."""


class Copy:
    """A deep copy of a function and its arguments, whose weights take no memory until written.

    It has none of the user's hooks. With ``in_fp32``, half precision is widened. What a function
    reaches through a global variable is not copied. ``modules`` pairs each module with its copy.
    """

    def __init__(self, function: Any, call: Call, in_fp32: bool) -> None:
        parts = [part for _, part in reachable((function, call), _held_by)]
        self._memo: dict[int, Any] = {}
        cells: list[CellType] = []
        for part in parts:
            if isinstance(part, Tensor) and not is_lazy(part):
                self._memo[id(part)] = _twin(part, in_fp32)
            elif isinstance(part, Module):
                self._memo |= hooks_without_observers(part)
                if (original := vars(part).get("_original")) is not None:
                    self._memo[id(original)] = None  # A replica would write its statistics there.
            elif isinstance(part, FunctionType) and part.__closure__:
                self._memo[id(part)] = _with_own_cells(part, cells)
        self._weights = [twin for twin in self._memo.values() if isinstance(twin, Parameter)]
        try:
            self.function, self._call = copy.deepcopy((function, call), self._memo)
            for cell in cells:
                if isinstance(cell.cell_contents, _FOLLOWED):
                    cell.cell_contents = copy.deepcopy(cell.cell_contents, self._memo)
        except Exception as error:  # Each class refuses in its own way.
            self.release()
            if is_out_of_memory(error):
                raise
            raise UncopyableError(f"it cannot be copied ({brief(error)})") from None
        twins = [(part, self._memo.get(id(part))) for part in parts if isinstance(part, Module)]
        self.modules = [(part, twin) for part, twin in twins if twin is not None]
        self.has_generators = any(isinstance(part, GENERATORS) for part in parts)

    def call(self) -> Any:
        """Call the copy of the function with the copies of its arguments."""
        return self.function(*self._call[0], **self._call[1])

    def changes(self) -> Iterator[tuple[tuple[int, str], Tensor, bool]]:
        """The tensors that the copied modules have changed or set, and whether each is an update.

        An update is a new value for a buffer or a frozen weight, such as a running average.
        """
        for number, (module, twin) in enumerate(self.modules):
            kept = dict(module.named_buffers(recurse=False))
            kept |= {k: w for k, w in module.named_parameters(recurse=False) if not w.requires_grad}
            for name in (*kept, *(k for k, v in vars(twin).items() if isinstance(v, Tensor))):
                before, now = getattr(module, name, None), getattr(twin, name, None)
                if not isinstance(now, Tensor) or is_lazy(now) or now.layout != torch.strided:
                    continue
                is_alike = isinstance(before, Tensor) and before.shape == now.shape
                if name not in kept or not (is_alike and now.equal(before.to(now))):  # type: ignore[union-attr]
                    yield (number, name), now.detach().clone(), is_alike and name in kept

    def release(self) -> None:
        """Let go of the weights' memory. If it were still shared, the next update would move it."""
        for weight in self._weights:
            weight.data = weight.new_empty(0)


def _held_by(part: Any) -> dict[Any, Any]:
    if isinstance(part, dict | list | tuple):
        return dict(enumerate(part.values() if isinstance(part, dict) else part))
    if isinstance(part, Module):
        values = (value for name, value in vars(part).items() if name != "_original")
        return dict(enumerate(v for v in values if not isinstance(v, dict | set) or v))
    if isinstance(part, partial):
        return {0: part.func, 1: part.args, 2: part.keywords}
    if isinstance(part, MethodType):
        return {0: part.__self__}
    held = []
    for cell in part.__closure__ or () if isinstance(part, FunctionType) else ():
        with suppress(ValueError):  # An empty cell.
            held.append(cell.cell_contents)
    return dict(enumerate(value for value in held if isinstance(value, _FOLLOWED)))


def _twin(x: Tensor, in_fp32: bool) -> Tensor:
    y = plain(x).detach()
    if in_fp32 and y.dtype in (torch.float16, torch.bfloat16):
        y = y.float()
    else:
        y = lazy_clone(y) if isinstance(x, Parameter) else y.clone()
    if isinstance(x, Ragged):
        return mark(y, x.row_layout, x.shares)
    if isinstance(x, Parameter):
        y = Parameter(y, x.requires_grad)
        vars(y).update(vars(x) | vars(y))
    return y


def _with_own_cells(function: FunctionType, cells: list[CellType]) -> FunctionType:
    """``deepcopy`` takes a function as it is, so a lambda would still call the user's module."""
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # An empty cell.
            cells.append(cell := CellType(cell.cell_contents))
        closure.append(cell)
    twin = FunctionType(function.__code__, function.__globals__, closure=tuple(closure))
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin

"""Try a call on a copy of its module, so that there is nothing to put back."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from speechbrain.processing.features import GlobalNorm
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from robust_sb.audit.divergence import Divergence
from robust_sb.audit.verdict import share_record
from robust_sb.compat import torch_internals as internals
from robust_sb.core.context import extending, muted
from robust_sb.core.diagnosis import brief, is_out_of_memory
from robust_sb.core.indices import checking_indices
from robust_sb.core.ranks import world_size
from robust_sb.core.snapshot import GENERATORS, is_users, reachable, same_draws_after
from robust_sb.ragged.notices import InexactError, suppress_length_warnings
from robust_sb.ragged.tensor import Ragged, mark, plain
from robust_sb.swap.given import Call, Function
from robust_sb.swap.statistics import fill_in_statistics

# The random generators and TF32 belong to the process, so two threads' trials must not overlap.
_TURN = threading.RLock()
_PATIENCE = 10  # Seconds. A thread that the trial itself has started would wait for ever.
_TABLES = (dict, OrderedDict, set)
_FOLLOWED = (Module, Tensor, FunctionType, MethodType, partial)  # Out of a function's closure.


class Mode(Enum):
    """Which modules are in training mode during a trial."""

    CURRENT = "those that are now"
    OWN_CODE = "those of the user's own classes that are now, so no library's dropout or norm"
    EVAL = "none"


class CollectiveError(RuntimeError):
    """The model tried to talk to the other processes during a trial."""


@contextmanager
def trial(function: Function, call: Call, mode: Mode, in_fp32: bool = True) -> Iterator["Copy"]:
    """Yield a copy of ``function`` and of the arguments of its ``call``, to be called in here.

    Every trial starts from the same random state. It has no gradients, logs nothing, may not talk
    to other processes and has its indices checked. ``in_fp32`` turns autocast and TF32 off.
    """
    tensors = [leaf for leaf in internals.tree_leaves(call) if isinstance(leaf, Tensor)]
    with ExitStack() as stack:
        if _TURN.acquire(timeout=_PATIENCE):
            stack.callback(_TURN.release)
        for context in (
            muted(),
            same_draws_after(),
            torch.no_grad(),
            suppress_length_warnings(),
            extending(),
        ):
            stack.enter_context(context)
        if world_size() > 1:
            stack.enter_context(internals.before_each_operator(_refuse_collectives))
        clone = Copy(function, call, in_fp32)
        stack.callback(clone.release)
        for module, copied in clone.modules:
            share_record(module, copied)
            _set_mode(copied, mode)
        if in_fp32:
            stack.enter_context(without_rounding({"cpu", *(x.device.type for x in tensors)}))
        stack.enter_context(checking_indices(*tensors))
        yield clone


def find_divergence(
    divergence: Divergence, function: Function, alone: Call, batch: Call, mode: Mode
) -> None:
    """Fill in ``divergence``, by trying ``function`` on a row ``alone`` and on its ``batch``."""
    for call in alone, batch:
        is_batch = call is batch
        with (
            trial(function, call, mode) as clone,
            divergence.watching(clone.modules, is_batch),
            divergence,
        ):
            divergence.end_with(clone.call())


def must_propagate(error: Exception) -> bool:
    """Whether ``error`` must reach the caller, with no other way of making the call tried."""
    return (
        isinstance(error, InexactError)
        or is_out_of_memory(error)
        or internals.is_recomputation_over(error)
    )


def _refuse_collectives(name: str, _: Any) -> None:
    if "c10d" in name:
        raise CollectiveError(f"it calls {name}")


def _set_mode(module: Module, mode: Mode) -> None:
    if mode == Mode.EVAL or (mode == Mode.OWN_CODE and not is_users(type(module).__module__)):
        for part in module.modules() if isinstance(module, torch.jit.ScriptModule) else [module]:
            part.training = False
        fill_in_statistics([module])
        if isinstance(module, GlobalNorm):  # It would update in eval mode too.
            module.frozen = True
            module.running_std = module.running_std.where(module.running_std > 0, 1)


def without_rounding(devices: set[str]) -> ExitStack:
    """Turn off autocast and TF32, until the stack that is returned is closed."""
    stack = ExitStack()
    for device in filter(torch.amp.is_autocast_available, devices):
        if torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    # torch has old and new settings for TF32. The old ones also write the new ones, and cannot be
    # read once the two disagree. torch 2.6 has only the old ones.
    backends = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    found = [getattr(each, name, None) for each in backends for name in ("matmul", "conv", "rnn")]
    new: list[Any] = [setting for setting in found if hasattr(setting, "fp32_precision")]
    for setting in new:
        stack.callback(_restore_precision, setting, setting.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
    for setting in new:
        setting.fp32_precision = "ieee"
    return stack


def _restore_precision(setting: Any, precision: str) -> None:
    setting.fp32_precision = "none"  # It then follows the general setting, as it may have before.
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision


class UncopyableError(RuntimeError):
    """A module holds something that ``deepcopy`` refuses, such as a lock or an open file."""


class Copy:
    """A deep copy of a function and its arguments, whose weights take no memory until written.

    It has none of the user's hooks. With ``in_fp32``, half precision is widened. What a function
    reaches through a global variable is not copied. ``modules`` pairs each module with its copy.
    """

    def __init__(self, function: Function, call: Call, in_fp32: bool) -> None:
        parts = [part for _, part in reachable((function, call), _held_by)]
        self._memo: dict[int, Any] = {}
        cells: list[CellType] = []
        for part in parts:
            if isinstance(part, Tensor) and not is_lazy(part):
                self._memo[id(part)] = _cloned(part, in_fp32)
            elif isinstance(part, Module):
                empty = (v for v in vars(part).values() if type(v) in _TABLES and not v)
                self._memo |= {id(v): type(v)() for v in empty}  # Faster than `deepcopy` is.
                self._memo |= internals.hooks_without_observers(part)
                if (original := vars(part).get("_original")) is not None:
                    self._memo[id(original)] = None  # A replica would write its statistics there.
            elif isinstance(part, FunctionType) and part.__closure__:
                self._memo[id(part)] = _with_own_cells(part, cells)
        self._weights = [clone for clone in self._memo.values() if isinstance(clone, Parameter)]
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
        self.modules = [(part, clone) for part, clone in twins if clone is not None]
        self.has_generators = any(isinstance(part, GENERATORS) for part in parts)

    def call(self) -> Any:
        """Call the copy of the function with the copies of its arguments."""
        return self.function(*self._call[0], **self._call[1])

    def changes(self) -> Iterator[tuple[tuple[int, str], Tensor, bool]]:
        """The tensors that the copied modules have changed or set, and whether each is an update.

        An update is a new value for a buffer or a frozen weight, such as a running average.
        """
        for number, (module, clone) in enumerate(self.modules):
            kept = dict(module.named_buffers(recurse=False))
            kept |= {k: w for k, w in module.named_parameters(recurse=False) if not w.requires_grad}
            for name in (*kept, *(k for k, v in vars(clone).items() if isinstance(v, Tensor))):
                before, now = getattr(module, name, None), getattr(clone, name, None)
                if not isinstance(now, Tensor) or is_lazy(now) or now.layout != torch.strided:
                    continue
                is_alike = isinstance(before, Tensor) and before.shape == now.shape
                if name not in kept or not (is_alike and now.equal(before.to(now))):  # type: ignore[union-attr]
                    yield (number, name), now.detach().clone(), is_alike and name in kept

    def release(self) -> None:
        """Let go of the weights' memory. If it were still shared, the next update would move it."""
        for weight in self._weights:
            weight.data = weight.new_empty(0)


def _held_by(part: object) -> dict[Any, Any]:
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


def _cloned(x: Tensor, in_fp32: bool) -> Tensor:
    y = plain(x).detach()
    if in_fp32 and y.dtype in (torch.float16, torch.bfloat16):
        y = y.float()
    else:
        y = internals.lazy_clone(y) if isinstance(x, Parameter) else y.clone()
    if isinstance(x, Ragged):
        return mark(y, x.row_layout, x.row_index)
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
    clone = FunctionType(function.__code__, function.__globals__, closure=tuple(closure))
    clone.__defaults__, clone.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    vars(clone).update(vars(function))
    return clone

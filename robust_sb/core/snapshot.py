"""Find the objects in which a recipe keeps its state, and put back what a trial changed in them.

``state_dict`` is not enough: SpeechBrain keeps statistics, augmentation choices and metrics in
plain attributes. Each object is restored in place, which keeps every reference to it valid. Global
variables, classes and files are left alone, since another thread may own them.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from robust_sb.core.context import muted

Route = tuple[Any, ...]  # The keys, indices and attribute names that lead to an object.

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_ATOMS = (str, bytes, int, float, type(None), Enum, ModuleType)
_OF_TORCH = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.GradScaler,
    DataLoader,
    Sampler,
)
_LIBRARIES = ("speechbrain", "robust_sb")
_MAX_ITEMS = 10_000  # A longer container holds a corpus, whose items are not looked into.
CONTAINERS = (dict, list, set, deque)


def held_by(part: Any) -> dict[Any, Any]:
    """What ``part`` holds, by keys that are the same in another run of the script."""
    if isinstance(part, dict | list | tuple | deque):
        if len(part) > _MAX_ITEMS or (isinstance(part, dict) and "__builtins__" in part):
            return {}
        if not isinstance(part, dict):
            return dict(enumerate(part))
        items = enumerate(dict.items(part))
        return {key if isinstance(key, str | int) else (at,): value for at, (key, value) in items}
    if isinstance(part, MethodType):
        return {"self": part.__self__}
    if isinstance(part, partial):
        return {"func": part.func, "args": part.args, "keywords": part.keywords}
    if isinstance(part, CellType):
        with suppress(ValueError):  # An empty cell.
            return {"contents": part.cell_contents}
    if isinstance(part, FunctionType):
        return _used_by(part)
    if isinstance(part, type):
        own = [kind for kind in reversed(part.__mro__) if is_users(kind.__module__)]
        return {name: value for kind in own for name, value in vars(kind).items()}
    if isinstance(part, Dataset) and not isinstance(part, IterableDataset):
        members = getattr(part, "__dict__", {}).items()
        return {k: v for k, v in members if k == "pipeline" or isinstance(v, GENERATORS)}
    return {"vars": vars(part), "class": type(part)} if _is_followed(part) else {}


def reachable(
    root: Any, inside: Callable[[Any], dict[Any, Any]] = held_by
) -> Iterator[tuple[Route, Any]]:
    """``root`` and each object that it holds, once, with the shortest route to it."""
    seen = {id(root): root}
    queue: deque[tuple[Route, Any]] = deque([((), root)])
    while queue:
        route, part = queue.popleft()
        yield route, part
        for key, child in inside(part).items():
            if id(child) not in seen and not isinstance(child, _ATOMS):
                seen[id(child)] = child
                queue.append(((*route, key), child))


@cache
def is_users(module: str | None) -> bool:
    """Whether ``module`` is the script or its own code, as opposed to a library."""
    package = (module or "builtins").partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or "-packages" not in file


def _is_recipes(module: str | None) -> bool:
    return is_users(module) or (module or "").partition(".")[0] in _LIBRARIES


def _is_followed(part: Any) -> bool:
    """Whether to look inside ``part``. Other libraries' objects may belong to a thread."""
    if isinstance(part, torch.Tensor) or not hasattr(part, "__dict__"):
        return False
    return isinstance(part, (*_OF_TORCH, SimpleNamespace)) or any(
        _is_recipes(kind.__module__) for kind in type(part).__mro__
    )


def _used_by(function: FunctionType) -> dict[Any, Any]:
    """A function's closure and, for the user's own, the global variables that it names."""
    if not _is_recipes(function.__module__):
        return {}
    used: dict[Any, Any] = dict(
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    )
    scope = function.__globals__
    if is_users(scope.get("__name__")):
        used |= {(name,): scope[name] for name in _names(function.__code__) if name in scope}
        if "__path__" not in scope:  # Imports add to a package's table, which must keep them.
            used[()] = scope
    return used


def _names(code: CodeType) -> list[str]:
    inner = [const for const in code.co_consts if isinstance(const, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


@contextmanager
def preserved(*roots: Any) -> Iterator[list[torch.nn.Module]]:
    """Restore ``roots`` and all that they hold on exit, and yield the modules among that."""
    parts = [part for _, part in reachable(roots, _owned_by)]
    with muted(), same_draws_after(), ExitStack() as undo:
        for step in reversed([step for part in parts for step in _undo_steps(part)]):
            undo.callback(step)
        yield [part for part in parts if isinstance(part, torch.nn.Module)]


@contextmanager
def same_draws_after() -> Iterator[None]:
    """What is drawn within this from the global generators is drawn again afterwards."""
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)


def is_same_state(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Whether nothing was drawn between two calls of ``random_state``."""
    both = zip(*([s[0], *s[1], s[2], *s[3]] for s in (one, other)), strict=False)
    return all(a == b if isinstance(a, tuple) else np.array_equal(a, b) for a, b in both)


def random_state() -> tuple[Any, ...]:
    """The state of the global generators of Python, NumPy and torch."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    torch.cuda.set_rng_state_all(state[3][: torch.cuda.device_count()])


def contents(part: Any) -> Any:
    """A shallow copy of a container or a closure's cell, or a generator's state. Else ``None``."""
    if isinstance(part, CONTAINERS):
        return dict(dict.items(part)) if isinstance(part, dict) else list(part)
    if isinstance(part, CellType):
        with suppress(ValueError):  # An empty cell.
            return [part.cell_contents]
    if isinstance(part, torch.Generator | np.random.RandomState):
        return (part.get_state(),)
    if isinstance(part, np.random.Generator):
        return (part.bit_generator.state,)
    if isinstance(part, random.Random) and not isinstance(part, random.SystemRandom):
        return (part.getstate(),)
    return None


def refill(part: Any, saved: Any) -> None:
    """Give ``part`` the ``contents`` that it had."""
    if isinstance(part, CONTAINERS):
        if (saved or part) and not is_same(contents(part), saved):  # Most hook tables are empty.
            part.clear()
            (part.extend if isinstance(part, list | deque) else part.update)(saved)
    elif isinstance(part, CellType):
        part.cell_contents = saved[0]
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = saved[0]
    else:
        (part.setstate if isinstance(part, random.Random) else part.set_state)(saved[0])


def is_same(now: Any, before: Any) -> bool:
    """Whether two ``contents`` hold the very same objects."""
    now, before = ([*c, *c.values()] if isinstance(c, dict) else c for c in (now, before))
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def has_values(tensor: Tensor) -> bool:
    """Whether ``tensor`` is a dense one whose values can be read."""
    return not (is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided)


def _owned_by(part: Any) -> dict[Any, Any]:
    if not isinstance(part, FunctionType | type):
        return held_by(part)
    # Of what a function or a class names, only what a step may train or draw from.
    used = (
        held_by(v).get("contents") if isinstance(v, CellType) else v for v in held_by(part).values()
    )
    kinds = torch.nn.Module, torch.optim.Optimizer, FunctionType, *GENERATORS
    return dict(enumerate(value for value in used if isinstance(value, kinds)))


def _undo_steps(part: Any) -> Iterator[Callable[[], Any]]:
    if (saved := contents(part)) is not None:
        yield partial(refill, part, saved)
    elif isinstance(part, Tensor):
        yield _tensor_undo(part)
    elif isinstance(part, torch.jit.ScriptModule):  # Its state lives outside Python.
        yield partial(setattr, part, "training", part.training)
        yield from map(_tensor_undo, [*part.parameters(False), *part.buffers(False)])
    elif isinstance(part, torch.nn.Module):  # A lazy module changes class at its first call.
        yield partial(object.__setattr__, part, "__class__", type(part))


def _tensor_undo(tensor: Tensor) -> Callable[[], None]:
    cls, data, requires_grad = type(tensor), tensor.data, tensor.requires_grad
    values = data.to("cpu", copy=True) if has_values(tensor) else None
    grad = tensor.grad if tensor.is_leaf else None

    def undo() -> None:
        tensor.data = data
        tensor.__class__ = cls
        if values is not None and not torch.equal(data.cpu(), values):
            data.copy_(values)
        if tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        if tensor.is_leaf and tensor.grad is not grad:
            tensor.grad = grad

    return undo

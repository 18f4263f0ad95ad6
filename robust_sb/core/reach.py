"""Find the objects in which a recipe keeps its state.

``state_dict`` is not enough: SpeechBrain keeps normalisation statistics, augmentation choices and
metrics in plain attributes, and scripts keep more in closures and global variables.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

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

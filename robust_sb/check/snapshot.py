"""Run a model for a trial, then put back everything that the trial changed.

``state_dict`` is not enough: SpeechBrain keeps normalisation statistics, augmentation choices and
metrics in plain attributes. So this follows attributes, containers and closures, and restores each
in place, which keeps every reference to them valid.
"""

import logging
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

_ATOMS = (str, bytes, int, float, type(None), type, ModuleType)
_FOLLOWED = (torch.nn.Module, torch.optim.Optimizer, DataLoader, Sampler, SimpleNamespace)


@contextmanager
def preserved(*roots: Any) -> Iterator[list[torch.nn.Module]]:
    """Restore ``roots``, all that they hold and the global random state on exit.

    The log is held back meanwhile, as the real run will write it. Yields the modules found.
    """
    parts = list(_reachable(roots))
    undo = [step for part in parts for step in _undo_steps(part)]
    undo += [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(logging.disable, logging.root.manager.disable),
    ]
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    logging.disable(max(logging.ERROR, logging.root.manager.disable))
    try:
        with torch.random.fork_rng(devices, device_type="cuda"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield [part for part in parts if isinstance(part, torch.nn.Module)]
    finally:
        for step in undo:
            step()


def _reachable(roots: tuple[Any, ...]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    stack = list(roots)
    while stack:
        part = stack.pop()
        if not isinstance(part, _ATOMS) and id(part) not in seen:
            seen[id(part)] = part
            yield part
            stack += _held_by(part)


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, list | tuple | set | deque):
        return list(part)
    if isinstance(part, MethodType):
        return [part.__self__]
    if isinstance(part, partial):
        return [part.func, part.args, part.keywords]
    if isinstance(part, FunctionType):
        if not _is_recipe_code(part.__module__):
            return []
        held = [part.__globals__.get(name) for name in part.__code__.co_names]
        for cell in part.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                held.append(cell.cell_contents)
        return held
    if isinstance(part, DynamicItemDataset):
        return [part.pipeline]
    return [vars(part)] if _is_followed(part) else []


def _is_followed(part: Any) -> bool:
    """Stored data stays out, and so do other libraries' objects, which may belong to a thread."""
    if isinstance(part, Dataset) and not isinstance(part, IterableDataset):
        return False
    if isinstance(part, torch.jit.ScriptModule | Tensor) or not hasattr(part, "__dict__"):
        return isinstance(part, torch.jit.ScriptModule)
    return isinstance(part, _FOLLOWED) or any(
        _is_recipe_code(cls.__module__) for cls in type(part).__mro__
    )


@cache
def _is_recipe_code(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in ("speechbrain", "robust_sb", "__main__"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.stdlib_module_names and "-packages" not in file


def _undo_steps(part: Any) -> Iterator[Callable[[], Any]]:
    if isinstance(part, dict | list | set | deque):
        yield partial(_refill, part, dict(part) if isinstance(part, dict) else list(part))
    elif isinstance(part, Tensor):
        yield _tensor_undo(part)
    elif isinstance(part, torch.jit.ScriptModule):  # Its state lives outside Python.
        yield partial(setattr, part, "training", part.training)
        yield from map(_tensor_undo, [*part.parameters(False), *part.buffers(False)])
    elif isinstance(part, torch.nn.Module):  # A lazy module changes class at its first call.
        yield partial(object.__setattr__, part, "__class__", type(part))
    elif isinstance(part, torch.Generator | np.random.RandomState):
        yield partial(part.set_state, part.get_state())  # type: ignore[arg-type]
    elif isinstance(part, np.random.Generator):
        yield partial(setattr, part.bit_generator, "state", part.bit_generator.state)
    elif isinstance(part, random.Random) and not isinstance(part, random.SystemRandom):
        yield partial(part.setstate, part.getstate())


def _refill(container: Any, saved: Any) -> None:
    def contents(items: Any) -> list[Any]:
        return [*items, *items.values()] if isinstance(items, dict) else list(items)

    now, before = contents(container), contents(saved)
    if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(saved)


def _tensor_undo(tensor: Tensor) -> Callable[[], None]:
    cls, data, requires_grad = type(tensor), tensor.data, tensor.requires_grad
    has_values = not (is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided)
    values = data.to("cpu", copy=True) if has_values else None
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

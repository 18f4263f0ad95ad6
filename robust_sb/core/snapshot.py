"""Run a model for a trial, then put back everything that the trial changed.

Each object is restored in place, which keeps every reference to it valid.
"""

import logging
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from robust_sb.core.reach import held_by, is_users, reachable

CONTAINERS = (dict, list, set, deque)


class Snapshot:
    """The state of ``roots``, of all that they hold and of the global random generators.

    A trial that trains nothing saves a copy of the model by leaving out the weights and optimisers.
    """

    def __init__(self, *roots: Any, with_weights: bool = True) -> None:
        inside = held_by if with_weights else _held_for_forward
        parts = [part for _, part in reachable(roots, inside)]
        if not with_weights:
            parts = [p for p in parts if not isinstance(p, torch.nn.Parameter) or is_lazy(p)]
        self.modules = [part for part in parts if isinstance(part, torch.nn.Module)]
        self._undo = [step for part in parts for step in _undo_steps(part)]
        self._undo.append(partial(set_random_state, random_state()))

    @contextmanager
    def restored(self) -> Iterator[list[torch.nn.Module]]:
        """Restore the state on exit. Logging is muted until then: the real run will repeat it."""
        level = logging.root.manager.disable
        logging.disable(max(logging.ERROR, level))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield self.modules
        finally:
            for step in self._undo:
                step()
            logging.disable(level)


def preserved(*roots: Any) -> AbstractContextManager[list[torch.nn.Module]]:
    """Restore ``roots`` on exit, and yield the modules that they hold."""
    return Snapshot(*roots).restored()


def random_state() -> tuple[Any, ...]:
    """The state of the global generators of Python, NumPy and torch."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: tuple[Any, ...]) -> None:
    """Go back to what ``random_state`` returned."""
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


def _held_for_forward(part: Any) -> dict[Any, Any]:
    return {} if isinstance(part, torch.optim.Optimizer | DataLoader) else held_by(part)


def _undo_steps(part: Any) -> Iterator[Callable[[], Any]]:
    if (saved := contents(part)) is not None:
        yield partial(refill, part, saved)
    elif isinstance(part, type) and is_users(part.__module__):
        yield partial(_restore_class, part, dict(vars(part)))
    elif isinstance(part, Tensor):
        yield _tensor_undo(part)
    elif isinstance(part, torch.jit.ScriptModule):  # Its state lives outside Python.
        yield partial(setattr, part, "training", part.training)
        yield from map(_tensor_undo, [*part.parameters(False), *part.buffers(False)])
    elif isinstance(part, torch.nn.Module):  # A lazy module changes class at its first call.
        yield partial(object.__setattr__, part, "__class__", type(part))


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)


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

"""Run some objects for a trial, then put back what the trial changed in them.

Each is restored in place, which keeps every reference to it valid. Global variables, classes and
files are left alone, since another thread may own them.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from robust_sb.core.muting import muted
from robust_sb.core.reach import GENERATORS, held_by, reachable

CONTAINERS = (dict, list, set, deque)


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

"""The processes that train together, of which there may be only one."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import torch.distributed as dist
from speechbrain.utils import distributed

T = TypeVar("T")

_held: list[Any] = []


def is_distributed() -> bool:
    """Whether a process group has been started."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather(value: T) -> list[T]:
    """What each process passes, by rank. All of them must call it."""
    parts = [value] * world_size()
    if is_distributed():
        dist.all_gather_object(parts, value)
    return parts


def without_collectives() -> AbstractContextManager[Any]:
    """Turn off SpeechBrain's collective calls, so that a rank that fails cannot hang the others."""
    return getattr(distributed, "MainProcessContext", nullcontext)()


def prepare_to_exit() -> None:
    """Keep gloo from aborting a process whose work is done. Call it after the last exchange.

    Gloo's threads free a call's tensors after the call has returned, and abort the process if
    Python has begun to exit by then. They can outlive ``destroy_process_group``. A barrier holds
    the calls that were in progress, so keeping the barrier leaves those threads nothing to free.
    """
    if is_distributed() and dist.get_backend() == "gloo":
        with suppress(RuntimeError):  # Another process has already left, which it may.
            _held.append(dist.barrier(async_op=True))
            _held[-1].wait()

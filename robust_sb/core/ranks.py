"""The processes that train together, of which there may be only one."""

from typing import Any

import torch.distributed as dist


def is_distributed() -> bool:
    """Whether a process group has been started."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's place among them."""
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    """How many they are."""
    return dist.get_world_size() if is_distributed() else 1


def gather(mine: Any) -> list[Any]:
    """What each process passes, by rank. All of them must call it."""
    parts = [mine] * world_size()
    if is_distributed():
        dist.all_gather_object(parts, mine)
    return parts

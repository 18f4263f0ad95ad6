"""Run a model and leave no trace: no gradient, draw, statistic, counter, hook or collective."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
from speechbrain.processing.features import GlobalNorm
from torch.nn.parallel import DistributedDataParallel

from robust_sb.compat.torch_internals import refusing_collectives, without_observers
from robust_sb.core.ranks import alone, world_size
from robust_sb.core.reach import is_users
from robust_sb.core.snapshot import Snapshot
from robust_sb.ragged.notices import lengths_are_moot
from robust_sb.ragged.statistics import fill_in_statistics

# A trial saves and restores the state of the process, so those of two threads must not overlap.
_TURN = threading.RLock()
_PATIENCE = 10  # Seconds. A thread that the trial itself has started would wait for ever.


class Mode(Enum):
    """Which modules are in training mode during a trial."""

    AS_IT_IS = "those that are now"
    OWN_CODE = "those of the user's own classes that are now, so no library's dropout or norm"
    EVAL = "none"
    TRAIN = "all"


class CollectiveError(RuntimeError):
    """The model tried to talk to the other processes during a trial."""


def trial(root: Any, mode: Mode) -> AbstractContextManager[list[torch.nn.Module]]:
    """Run without a trace: on exit, all state but the weights is restored. Yields the modules."""
    return trials(root, mode)()


def trials(root: Any, mode: Mode) -> Callable[[], AbstractContextManager[list[torch.nn.Module]]]:
    """``trial`` for several runs in a row, which share one snapshot."""
    return partial(_trial, cache(partial(Snapshot, root, with_weights=False)), mode)


@contextmanager
def _trial(snapshot: Callable[[], Snapshot], mode: Mode) -> Iterator[list[torch.nn.Module]]:
    with ExitStack() as stack:
        if _TURN.acquire(timeout=_PATIENCE):
            stack.callback(_TURN.release)
        modules = stack.enter_context(snapshot().restored())
        stack.enter_context(without_observers(modules))
        stack.enter_context(torch.no_grad())
        stack.enter_context(lengths_are_moot())
        # Autocast would keep a weight's cast, which has no gradient here, for the real call.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if world_size() > 1:
            stack.enter_context(refusing_collectives(CollectiveError))
            if mode != Mode.TRAIN:
                stack.enter_context(alone())
        for module in modules:
            _prepare(module, mode)
        yield modules


def _prepare(module: Any, mode: Mode) -> None:
    if mode == Mode.TRAIN:
        module.training = True
        return
    if isinstance(module, DistributedDataParallel):
        module.require_forward_param_sync = False
    if mode == Mode.EVAL or (mode == Mode.OWN_CODE and not is_users(type(module).__module__)):
        module.training = False
        fill_in_statistics([module])
        if isinstance(module, GlobalNorm):  # It would update in eval mode too.
            module.frozen = True
            module.running_std.data = module.running_std.where(module.running_std > 0, 1)

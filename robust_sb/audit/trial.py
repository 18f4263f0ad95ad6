"""Try a call on a copy of its module, so that there is nothing to put back."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from typing import Any

import torch
from speechbrain.processing.features import GlobalNorm
from torch import Tensor

from robust_sb.audit.comparison import Parting
from robust_sb.audit.copying import Copy
from robust_sb.audit.watch import share_record
from robust_sb.compat.torch_internals import (
    before_each_operator,
    is_recomputation_over,
    tree_leaves,
)
from robust_sb.core.diagnosis import is_out_of_memory
from robust_sb.core.indices import checking_indices
from robust_sb.core.muting import muted
from robust_sb.core.ranks import world_size
from robust_sb.core.reach import is_users
from robust_sb.core.snapshot import same_draws_after
from robust_sb.ragged.notices import InexactError, lengths_are_moot
from robust_sb.ragged.signatures import Call
from robust_sb.ragged.statistics import fill_in_statistics

# The random generators and TF32 belong to the process, so two threads' trials must not overlap.
_TURN = threading.RLock()
_PATIENCE = 10  # Seconds. A thread that the trial itself has started would wait for ever.


class Mode(Enum):
    """Which modules are in training mode during a trial."""

    CURRENT = "those that are now"
    OWN_CODE = "those of the user's own classes that are now, so no library's dropout or norm"
    EVAL = "none"


class CollectiveError(RuntimeError):
    """The model tried to talk to the other processes during a trial."""


@contextmanager
def trial(function: Any, call: Call, mode: Mode, in_fp32: bool = True) -> Iterator[Copy]:
    """Yield a copy of ``function`` and of the arguments of its ``call``, to be called in here.

    Every trial starts from the same random state. It has no gradients, logs nothing, may not talk
    to other processes and has its indices checked. ``in_fp32`` turns autocast and TF32 off.
    """
    tensors = [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]
    with ExitStack() as stack:
        if _TURN.acquire(timeout=_PATIENCE):
            stack.callback(_TURN.release)
        for context in muted(), same_draws_after(), torch.no_grad(), lengths_are_moot():
            stack.enter_context(context)
        if world_size() > 1:
            stack.enter_context(before_each_operator(_refuse_collectives))
        twin = Copy(function, call, in_fp32)
        stack.callback(twin.release)
        for module, copied in twin.modules:
            share_record(module, copied)
            _set_mode(copied, mode)
        if in_fp32:
            stack.enter_context(without_rounding({"cpu", *(x.device.type for x in tensors)}))
        stack.enter_context(checking_indices(*tensors))
        yield twin


def find_parting(parting: Parting, function: Any, alone: Call, batch: Call, mode: Mode) -> None:
    """Fill in ``parting``, from trials of ``function`` on a row ``alone`` and on its ``batch``."""
    for call in alone, batch:
        with trial(function, call, mode) as twin, parting.watching(twin.modules, call is batch):
            twin.call()


def must_pass(error: Exception) -> bool:
    """Whether no other way of making the call may be tried after ``error``."""
    return (
        isinstance(error, InexactError) or is_out_of_memory(error) or is_recomputation_over(error)
    )


def _refuse_collectives(name: str, _: Any) -> None:
    if "c10d" in name:
        raise CollectiveError(f"it calls {name}")


def _set_mode(module: Any, mode: Mode) -> None:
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

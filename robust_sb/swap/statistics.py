"""Modules that take statistics across a batch's rows, and so cannot run one row at a time."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Classes, since SpeechBrain's lazy modules read their caller's source at every lookup.
from speechbrain.nnet.complex_networks.c_normalization import CBatchNorm
from speechbrain.nnet.quaternion_networks.q_normalization import QBatchNorm
from speechbrain.processing.features import GlobalNorm, InputNormalization

from robust_sb.compat.torch_internals import BatchNorm, parts_of
from robust_sb.core.context import patched

_STATISTICAL = (BatchNorm, CBatchNorm, QBatchNorm, InputNormalization, GlobalNorm)


def holds_batch_statistics(module: Any) -> bool:
    """Whether ``module`` would now take statistics across rows, or let them into its own."""
    if isinstance(module, torch.jit.ScriptModule):
        return any(m.training and "BatchNorm" in str(m.original_name) for m in module.modules())
    for part in (module, *parts_of(module)) if isinstance(module, torch.nn.Module) else ():
        if isinstance(part, _STATISTICAL) and _takes_statistics(part):
            return True
    return False


def _takes_statistics(norm: Any) -> bool:
    if isinstance(norm, GlobalNorm):
        return not norm.frozen and (
            norm.update_steps is None or norm.step_count < norm.update_steps
        )
    if isinstance(norm, InputNormalization):
        return norm.norm_type == "batch" or (norm.training and norm.norm_type != "sentence")
    return norm.training or (isinstance(norm, BatchNorm) and norm.running_mean is None)


@contextmanager
def statistics_frozen(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Within this, each norm that has statistics of its own uses them, and leaves them alone."""
    parts = {id(part): part for root in roots for part in (root, *parts_of(root))}
    with ExitStack() as patches:
        for part in parts.values():
            if isinstance(part, GlobalNorm) and _takes_statistics(part) and part.weight > 0:
                patches.enter_context(patched(part, frozen=True))
            elif isinstance(part, _STATISTICAL) and part.training and getattr(part, "count", 1):
                patches.enter_context(patched(part, training=False))
        yield


def fill_in_statistics(modules: Iterable[torch.nn.Module], device: Any = "cpu") -> None:
    """Give neutral statistics to normalisers that have seen no data, so they run in eval mode."""
    for module in modules:
        if isinstance(module, InputNormalization) and module.count == 0:
            module.glob_mean = torch.tensor(0.0, device=device)
            module.glob_std = torch.tensor(1.0, device=device)

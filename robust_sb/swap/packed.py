"""Leaving out a batch's padding: packed frames, and groups of rows of like length."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from speechbrain.inference.interfaces import Pretrained
from speechbrain.nnet.attention import PositionalwiseFeedForward
from speechbrain.nnet.containers import ModuleList
from speechbrain.nnet.linear import Linear
from torch import Tensor
from torch.nn import Module

from robust_sb.compat.torch_internals import children, count_weights, is_watched, parts_of
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_plain_cpu, upload
from robust_sb.fast.dropout import fast_dropout
from robust_sb.fast.packing import Packing, group_rows
from robust_sb.fast.products import linear
from robust_sb.ragged.joining import Groups, NotByRowError, joined_groups
from robust_sb.ragged.notices import Site
from robust_sb.ragged.tensor import Ragged
from robust_sb.swap import routes
from robust_sb.swap.following import attach_frames, detach_frames, follow
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.statistics import holds_batch_statistics

# Packing gives a GPU up to a fifth more operators to launch, so it must save as much of the work.
LEAST_PADDING = 0.2
# One more group calls each module again and reads each weight again. These are the multiply-adds
# that a CPU does in the time of either.
CALL, READ = 3_000_000, 30
SMALL = 1 << 16  # Values of input. Where the work is not known, a group must save this many.

Run = Callable[[Tensor, Frames], Any]


def can_skip_padding(module: Any, x: Tensor, frames: Frames) -> bool:
    """Whether the inside of ``module`` may see other shapes than those of the padded batch.

    A graph needs fixed shapes, and a hook expects them. Counts on a device would need a wait.
    """
    if not (frames.is_known and any(frames.tolist())):
        return False
    is_plain = is_plain_cpu(x) if x.is_cpu else not (x.is_meta or isinstance(x, Ragged))
    return is_plain and not is_watched(*parts_of(module))


def repays_packing(x: Tensor, frames: Frames) -> bool:
    """Whether a batch has enough padding. A CPU's packed path is faster even with none."""
    return x.is_cpu or sum(frames.tolist()) <= (1 - LEAST_PADDING) * len(x) * x.size(frames.dim)


def packed(module: Any, site: Site, packing: Packing) -> Any:
    """``module`` as a function of packed frames: as it is, by its ``_packed``, or by group."""
    route = routes.route(module)
    if route == routes.FRAME_WISE:
        return with_kernels(module)
    if route == routes.OURS and hasattr(module, "_packed"):
        return module._packed(packing)
    return by_group(module, site, packing)


def with_kernels(module: Any) -> Any:
    """A module that no hook watches, with our kernels for its matrix products and its dropout."""
    kind = type(module)
    if kind is torch.nn.Linear:
        return partial(linear, weight=module.weight, bias=module.bias)
    if kind is torch.nn.Sequential:
        return partial(reduce, lambda x, step: step(x), [with_kernels(step) for step in module])
    if kind is ModuleList:
        return partial(
            kind.forward, Proxy(module, layers=[with_kernels(step) for step in module.layers])
        )
    if kind in (Linear, PositionalwiseFeedForward):
        parts = {name: with_kernels(part) for name, part in children(module).items()}
        return partial(kind.forward, Proxy(module, **parts))
    return fast_dropout(module)


def by_group(module: Module, site: Site, packing: Packing) -> Callable[..., Tensor]:
    """``module`` as a function of packed frames, which calls it once for each group."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return packing.by_group(
            lambda part, frames: follow(module, site, frames, part, *args, **kwargs)[0], x
        )

    return run


def groups_for(
    module: Module, x: Tensor, frames: Frames, work: float | None = None
) -> Groups | None:
    """The rows of each group, or None if the batch stays whole. This is every model's rule.

    ``work`` is about how many multiply-adds one frame of input takes. With it, a CPU makes each
    split that saves more than it costs. Without it, or on another device, only a skewed batch is
    split. Statistics across the rows keep a batch whole.
    """
    if not frames.is_known or len(frames) < 2 or frames.are_all(size := x.size(frames.dim)):
        return None
    price = SMALL * len(x) * size / max(x.numel(), 1)
    if work:
        price = (CALL * len(parts_of(module)) + READ * count_weights(module)) / work
    groups = group_rows(frames.tolist(), price, only_if_skewed=not (work and x.is_cpu))
    if len(groups) == 1 or not can_skip_padding(module, x, frames):
        return None
    return None if holds_batch_statistics(module) else groups


def in_groups(module: Any, run: Run, x: Tensor, frames: Frames, work: float | None = None) -> Any:
    """``run(x, frames)``, which is what ``module`` does, split as ``groups_for`` says."""
    if (groups := groups_for(module, x, frames, work)) is None:
        return run(x, frames)
    outputs: list[Any] = []
    counts = torch.zeros_like(frames.counts)
    for rows in groups:  # The first keeps the batch's size, and so tells that of the output.
        size = max(frames.tolist()[rows[0]], 1) if outputs else x.size(frames.dim)
        index = torch.tensor(rows, device="cpu")
        part = x.narrow(frames.dim, 0, size).index_select(0, upload(index, x.device))
        own = Frames(frames.counts[index], frames.dim)
        output, after = detach_frames(run(part, own), module, own)
        outputs.append(output)
        counts[index] = after.counts
    try:  # An interface's outputs may have their rows on any axis.
        batch_dim = None if isinstance(module, Pretrained) else after.batch_dim
        output = joined_groups(outputs, groups, batch_dim)
    except NotByRowError:
        return run(x, frames)
    return attach_frames(output, Frames(counts, after.dim, after.batch_dim))

"""Running a model's children on packed frames, and when a model may leave out its padding."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from speechbrain.nnet.attention import PositionalwiseFeedForward
from speechbrain.nnet.containers import ModuleList
from speechbrain.nnet.linear import Linear
from torch import Tensor

from robust_sb.compat.torch_internals import children, count_weights, is_watched, parts_of
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_plain_cpu
from robust_sb.core.packing import Packing
from robust_sb.kernels.dropout import quick
from robust_sb.kernels.products import linear
from robust_sb.ragged.notices import Site
from robust_sb.ragged.tensor import Ragged
from robust_sb.swap import routes
from robust_sb.swap.following import bind, follow
from robust_sb.swap.proxy import Proxy

# Packing gives a GPU up to a fifth more operators to launch, so it must save as much of the work.
LEAST_PADDING = 0.2
LEAST_SAVED = 50_000_000  # Multiply-adds, to repay a CPU for copying own frames out and back.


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
        return tuned(module)
    if route == routes.OURS and hasattr(module, "_packed"):
        return module._packed(packing)
    return by_group(module, site, packing)


def skipping_padding(module: Any, site: Site, x: Tensor, frames: Frames) -> Any:
    """``module`` bound to the frames of ``x``. A frame-wise one runs on own frames if that pays."""
    size = x.size(1)
    if not (x.is_cpu and routes.route(module) == routes.FRAME_WISE and frames.is_known):
        return bind(module, site, frames)
    saved = (len(x) * size - sum(frames.tolist())) * count_weights(module)
    if saved < LEAST_SAVED or is_watched(module) or not can_skip_padding(module, x, frames):
        return module

    def run(x: Tensor) -> Tensor:
        own = frames.own_places(size, x.device)
        y = tuned(module)(x.flatten(0, 1).index_select(0, own).unsqueeze(0))[0]
        return frames.spread(y, size).unflatten(0, (len(x), size))

    return run


def tuned(module: Any) -> Any:
    """A module that no hook watches, with our kernels for its matrix products and its dropout."""
    kind = type(module)
    if kind is torch.nn.Linear:
        return partial(linear, weight=module.weight, bias=module.bias)
    if kind is torch.nn.Sequential:
        return partial(reduce, lambda x, step: step(x), [tuned(step) for step in module])
    if kind is ModuleList:
        return partial(kind.forward, Proxy(module, layers=[tuned(step) for step in module.layers]))
    if kind in (Linear, PositionalwiseFeedForward):
        parts = {name: tuned(part) for name, part in children(module).items()}
        return partial(kind.forward, Proxy(module, **parts))
    return quick(module)


def by_group(module: Any, site: Site, packing: Packing) -> Callable[..., Tensor]:
    """``module`` as a function of packed frames, which calls it once for each group."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return packing.by_group(
            lambda part, frames: follow(module, site, frames, part, *args, **kwargs)[0], x
        )

    return run

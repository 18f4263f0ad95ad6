"""Running a model without its padding: the one selector, and the two ways to do it.

``packed`` gives a module's function on a ``Packing``. ``in_groups`` cuts a batch into several that
have less padding, for a module that changes the number of frames.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import is_watched, parts_of
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_plain_cpu
from robust_sb.core.packing import Packing, group_rows
from robust_sb.kernels.dropout import quick
from robust_sb.ragged.notices import Site
from robust_sb.ragged.statistics import holds_batch_statistics
from robust_sb.swap import routes
from robust_sb.swap.following import follow, heard, told


def can_skip_padding(module: Any, x: Tensor, frames: Frames) -> bool:
    """Whether the inside of ``module`` may see other shapes than those of the padded batch.

    Each group is a few more launches, which cost a CPU little. A graph needs fixed shapes, and a
    hook expects them.
    """
    if not (is_plain_cpu(x) and frames.is_known and any(frames.tolist())):
        return False
    return not is_watched(*parts_of(module))


def packed(module: Any, site: Site, packing: Packing) -> Any:
    """``module`` as a function of packed frames: as it is, by its ``_packed``, or by group."""
    route = routes.route(module)
    if route == routes.FRAME_WISE:
        return quick(module)
    if route == routes.OURS and hasattr(module, "_packed"):
        return module._packed(packing)
    return by_group(module, site, packing)


def by_group(module: Any, site: Site, packing: Packing) -> Callable[..., Tensor]:
    """``module`` as a function of packed frames, which calls it once for each group."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return packing.by_group(
            lambda part, frames: follow(module, site, frames, part, *args, **kwargs)[0], x
        )

    return run


def in_groups(
    module: Any, run: Callable[[Tensor, Frames], Tensor], x: Tensor, frames: Frames, price: float
) -> Tensor:
    """``run(x, frames)``, in as many groups of rows as each save over ``price`` padded frames."""
    if not (is_plain_cpu(x) and frames.is_known and frames.dim == 1 and len(frames) > 1):
        return run(x, frames)
    counts = frames.tolist()
    groups = group_rows(counts, price)
    if (
        len(groups) == 1
        or not can_skip_padding(module, x, frames)
        or holds_batch_statistics(module)
    ):
        return run(x, frames)

    y: Any = None
    found = torch.zeros_like(frames.counts)
    for rows in groups:
        index = torch.tensor(rows, device="cpu")
        own = Frames(frames.counts[index])
        # The first keeps the batch's size, and so tells that of the output.
        size = x.size(1) if y is None else max(counts[rows[0]], 1)
        part, after = heard(run(x[:, :size].index_select(0, index), own), module, own)
        if y is None:
            y, dim = part.new_zeros(len(x), *part.shape[1:]), after.dim
        y[(index, *(slice(n) for n in part.shape[1:]))], found[index] = part, after.counts
    return told(y, Frames(found, dim))

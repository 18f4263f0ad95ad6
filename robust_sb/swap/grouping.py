"""Running a padded batch as a few groups of rows of like length, which have less padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import count_weights, parts_of, tree_unflatten
from robust_sb.core.frames import Frames
from robust_sb.core.packing import group_rows
from robust_sb.ragged.joining import NotByRowError, flattened
from robust_sb.ragged.statistics import holds_batch_statistics
from robust_sb.swap.following import heard, told
from robust_sb.swap.packed import can_skip_padding

# One more group calls each module again and reads each weight again. These are the multiply-adds
# that a CPU does in the time of either.
CALL, READ = 3_000_000, 30
SMALL = 1 << 16  # Values of input. Where the work is not known, a group must save this many.

Run = Callable[[Tensor, Frames], Any]
Groups = list[list[int]]


def groups_for(module: Any, x: Tensor, frames: Frames, work: float | None = None) -> Groups | None:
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
    results = on_groups(lambda x, own: heard(run(x, own), module, own), x, frames, groups)
    counts, first = torch.zeros_like(frames.counts), results[0][1]
    for rows, (_, after) in zip(groups, results, strict=True):
        counts[rows] = after.counts
    try:
        output = joined_groups([output for output, _ in results], groups, first.batch_dim)
    except NotByRowError:
        return run(x, frames)
    return told(output, Frames(counts, first.dim, first.batch_dim))


def on_groups(run: Run, x: Tensor, frames: Frames, groups: Groups) -> list[Any]:
    """Each group's result. The first keeps the batch's size, and so tells that of the output."""
    counts = frames.tolist()
    results: list[Any] = []
    for rows in groups:
        size = max(counts[rows[0]], 1) if results else x.size(frames.dim)
        index = torch.tensor(rows, device="cpu")
        part = x.narrow(frames.dim, 0, size).index_select(0, index.to(x.device))
        results.append(run(part, Frames(frames.counts[index], frames.dim)))
    return results


def joined_groups(outputs: list[Any], groups: Groups, batch_dim: int | None = None) -> Any:
    """The groups' outputs as the batch's: tensors padded with zeros, and lists in the rows' order.

    Raises ``NotByRowError`` if an output does not show which of its entries belong to which row.
    """
    flat = [flattened(output) for output in outputs]
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return tree_unflatten([_joined(parts, groups, batch_dim) for parts in columns], flat[0][1])


def _joined(parts: tuple[Any, ...], groups: Groups, batch_dim: int | None) -> Any:
    sizes, order = [len(rows) for rows in groups], [row for rows in groups for row in rows]
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, list) for part in parts) and list(map(len, parts)) == sizes:
        by_row = dict(zip(order, (entry for part in parts for entry in part), strict=True))
        return [by_row[row] for row in range(len(order))]
    shapes = [part.shape if isinstance(part, Tensor) else () for part in parts]
    axes = [list(seen) for seen in zip(*shapes, strict=False)]
    dims = [i for i, seen in enumerate(axes) if seen == sizes and batch_dim in (i, None)]
    if len(dims) != 1:
        raise NotByRowError("its result has no one axis for the rows")
    dim = dims[0]
    y = parts[0].new_zeros([len(order) if i == dim else max(seen) for i, seen in enumerate(axes)])
    for rows, part in zip(groups, parts, strict=True):
        y[tuple(rows if i == dim else slice(n) for i, n in enumerate(part.shape))] = part
    return y

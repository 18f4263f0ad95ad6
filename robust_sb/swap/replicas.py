"""Ragged tensors through ``DataParallel``, whose scatter and gather would make them plain."""

from typing import Any

from torch.nn.parallel import DataParallel

from robust_sb.compat.torch_internals import (
    call_directly,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from robust_sb.core.padding import extend
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.tensor import layout_of, mark, plain
from robust_sb.swap.proxy import Proxy


def across_replicas(wrapper: DataParallel[Any], args: Any, kwargs: Any) -> Any:
    """Give each replica the lengths of its own rows, and join their outputs with theirs."""
    if not wrapper.device_ids:
        return call_directly(wrapper, *args, **kwargs)
    layouts = list(map(layout_of, tree_leaves((args, kwargs))))

    def scatter(inputs: Any, named: Any, device_ids: Any) -> tuple[Any, Any]:
        shares, starts = [], [0] * len(layouts)
        for share in zip(*wrapper.scatter(plain(inputs), plain(named), device_ids), strict=False):
            leaves, spec = tree_flatten(share)
            for i, layout in enumerate(layouts):
                if layout and layout.batch:
                    rows = range(starts[i], starts[i] + leaves[i].size(_dim(wrapper)))
                    layout, starts[i] = layout.taking(rows, _dim(wrapper)), rows.stop
                leaves[i] = mark(leaves[i], layout) if layout else leaves[i]
            shares.append(tree_unflatten(leaves, spec))
        return tuple(zip(*shares, strict=True))  # type: ignore[return-value]

    def gather(outputs: Any, device: Any) -> Any:
        flat = [tree_flatten(output) for output in outputs]
        columns = zip(*(leaves for leaves, _ in flat), strict=True)
        return tree_unflatten([_gathered(wrapper, parts, device) for parts in columns], flat[0][1])

    return type(wrapper).forward(Proxy(wrapper, scatter=scatter, gather=gather), *args, **kwargs)  # type: ignore[arg-type]


def _gathered(wrapper: DataParallel[Any], parts: Any, device: Any) -> Any:
    layouts, parts = [layout_of(part) for part in parts], plain(list(parts))
    known = [layout for layout in layouts if layout]
    dims = sorted({axis.dim for layout in known for axis in layout.times})
    times = []
    for dim in dims:  # Replicas that ran row by row end with their own longest row.
        counts: list[int] = []
        for part, layout in zip(parts, layouts, strict=True):
            own = layout.on([dim]) if layout else []
            counts += own[0].counts if own else [part.size(dim)] * part.size(_dim(wrapper))
        size = max(part.size(dim) for part in parts)
        parts = [extend(part, dim, size) for part in parts]
        times.append(Axis.ragged(dim, size, counts))
    y = wrapper.gather(parts, device)
    if not known or any(layout.loss for layout in known):
        return mark(y, next(layout for layout in known if layout.loss)) if known else y
    rows = tuple(range(y.size(_dim(wrapper))))
    return mark(y, Layout(known[0].scope, rows, Axis(_dim(wrapper), len(rows)), tuple(times)))


def _dim(wrapper: DataParallel[Any]) -> int:
    return getattr(wrapper, "dim", 0)  # With no GPU it has none.

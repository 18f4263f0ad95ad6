"""The call of a module that has no class of ours, with ragged tensors or lengths of its own."""

import re
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel

from robust_sb.audit.arguments import leading_layout
from robust_sb.audit.explicit import with_given_lengths
from robust_sb.audit.ladder import call_on_ladder
from robust_sb.compat.torch_internals import (
    as_plain_tensors,
    call_directly,
    is_compiled,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
    wrapped_by,
)
from robust_sb.core.frames import Frames
from robust_sb.core.padding import extend
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.notices import Site, suppress_length_warnings
from robust_sb.ragged.relative import lengths_of, mark_lengths
from robust_sb.ragged.rules.norms import on_own_entries
from robust_sb.ragged.tensor import holds_ragged, layout_of, mark, mark_in_place, plain
from robust_sb.swap import routes
from robust_sb.swap.given import (
    Args,
    Function,
    Kwargs,
    given_lengths,
    parameters,
    parameters_of,
    unwrap,
)
from robust_sb.swap.proxy import Proxy


def call_foreign(
    module: object, site: Site, args: Args, kwargs: Kwargs, method: str, is_outermost: bool
) -> Any:
    """Call a module that has no class of ours. Plain input gives plain, zero-padded output."""
    function, names = unintercepted(module, method)
    is_augmenter = routes.rule_of(type(module)) == routes.AUGMENTER and method == "forward"
    first = layout_of(args[0]) if args else None
    if first and first.scope.is_audited and not is_augmenter:  # As in each step of a decoder.
        return _call_ragged(module, site, function, args, kwargs, method)
    # In a container of another type, a ragged tensor goes in as it does into a recipe's own code.
    is_carried = _can_see_ragged((args, kwargs))
    if is_augmenter:
        is_ours = type(module).__module__.startswith("robust_sb.")  # These read the lengths.
        return _augment(module, function, args, kwargs, is_ours)
    if not is_carried and _has_a_cache(kwargs):  # No audit could deal it out or put it back.
        return function(*args, **kwargs)
    if not (is_carried and leading_layout((args, kwargs)).scope.is_audited):
        given = args, kwargs
        args, kwargs = with_given_lengths(module, site, function, names, given)
        if not is_carried:
            if _can_see_ragged((args, kwargs)) and leading_layout((args, kwargs)).is_padded:
                return tree_map(
                    zero_padded, call_foreign(module, site, args, kwargs, method, False)
                )
            is_unpadded = holds_ragged((args, kwargs))
            if is_outermost and args and not is_unpadded and _is_signal(args[0]):
                site.warn_no_lengths(module, args[0])
            with suppress_length_warnings() if is_unpadded else nullcontext():
                return function(*given[0], **given[1])
    return _call_ragged(module, site, function, args, kwargs, method)


def _call_ragged(
    module: object, site: Site, function: Function, args: Args, kwargs: Kwargs, method: str
) -> Any:
    if isinstance(module, DataParallel):
        return across_replicas(module, args, kwargs)
    if isinstance(module, torch.nn.Module) and is_compiled(module):
        return _compiled(module, site, args, kwargs)
    if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
        if (layout := layout_of(args[0])) and layout.is_padded:
            with as_plain_tensors():
                return mark_in_place(on_own_entries(function, args[0], layout), layout)
        return mark(function(plain(args[0])), layout)
    return call_on_ladder(module, site, function, args, kwargs, method)


def unintercepted(module: Any, method: str) -> tuple[Any, tuple[str, ...]]:
    """A module's ``method`` as it was before ``convert``, and the names of its arguments."""
    if method != "forward":
        return partial(getattr(type(module), method), module), parameters_of(module, method)
    is_module = isinstance(module, torch.nn.Module)
    return partial(call_directly, module) if is_module else module, parameters(module)


def _can_see_ragged(call: Any) -> bool:
    return any(map(layout_of, tree_leaves(call)))


def _has_a_cache(kwargs: dict[str, Any]) -> bool:
    """Whether the call is one step of a stream or of a generation, which masks by itself."""
    caches = (value for name, value in kwargs.items() if re.search("cache$|past_key_value", name))
    return any(not isinstance(value, bool | None) for value in caches)


def _is_signal(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def zero_padded(leaf: object) -> Any:
    """A ragged tensor as a plain one, with zeros in the padding of floats."""
    if (layout := layout_of(leaf)) is None:
        return leaf
    return layout.fill(plain(leaf)) if _is_signal(leaf) else plain(leaf)


def _augment(module: object, function: Function, args: Args, kwargs: Kwargs, is_ours: bool) -> Any:
    """Run an augmenter on the padded batch, as on stock, and keep the relative lengths."""
    x = next((leaf for leaf in tree_leaves((args, kwargs)) if layout_of(leaf)), None)
    if x is None:
        return function(*args, **kwargs)
    layout, frames = x.row_layout, x.row_layout.frames(plain(x))
    output = plain(
        function(*args, **kwargs) if is_ours else function(*plain(args), **plain(kwargs))
    )
    y, lengths = output if isinstance(output, tuple) else (output, None)
    if lengths is not None:
        before = given_lengths(module, args, kwargs)
        is_same = before is not None and y.shape == plain(x).shape and lengths.equal(plain(before))
        if not is_same or layout.loss:
            layout = Layout.of(y, Frames.of(y, lengths.clamp(max=1)), layout.scope, layout.rows)
        return mark(y, layout), mark_lengths(lengths, layout)
    if layout.times and y.shape != plain(x).shape:
        frames = frames and Frames.of(y, lengths_of(x), dim=frames.dim)
        layout = Layout.of(y, frames, layout.scope, layout.rows) if frames else Layout(layout.scope)
    return mark(y, layout)


def _compiled(wrapper: Any, site: Site, args: Any, kwargs: Any) -> Any:
    """Call a compiled module. One of ours gets frame counts, and any other runs uncompiled."""
    inner, layout = unwrap(wrapper), layout_of(args[0]) if args else None
    frames = layout and layout.frames(x := plain(args[0]))
    if not leading_layout((args, kwargs)).times:
        output = call_directly(wrapper, *plain(args), **plain(kwargs))
        layout = leading_layout((args, kwargs))
        layout = Layout(layout.scope, loss=layout.loss)
        return tree_map(lambda y: mark(y, layout) if _is_signal(y) and y.dim() > 1 else y, output)
    is_ours = frames and routes.route(inner, frames.dim) == routes.OURS
    if not (layout and frames and is_ours and routes.is_all_ours(inner, frames.dim)):
        label = site.label(inner)
        site.warn(f"{label}: compiled", f"{label} runs uncompiled on batches that carry lengths.")
        return wrapped_by(wrapper)(*args, **kwargs)  # type: ignore[misc]
    # It would be compiled anew for each object that holds other counts.
    output = call_directly(wrapper, *plain(args), **plain(kwargs), num_frames=frames.on(x.device))
    after = frames.map(partial(routes.output_frames, inner))
    y, *rest = output if isinstance(output, tuple) else (output,)
    y = mark(y, Layout.of(y, after, layout.scope, layout.rows))
    return (y, *rest) if isinstance(output, tuple) else y


def across_replicas(wrapper: DataParallel[Any], args: Args, kwargs: Kwargs) -> Any:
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

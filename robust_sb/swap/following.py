"""Inside a class of ours: run any child on a padded batch, and learn the frames of its output."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel

from robust_sb.compat import torch_internals as internals
from robust_sb.core.diagnosis import tensors_in
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import Scope, Site
from robust_sb.ragged.relative import layout_for, with_frames
from robust_sb.ragged.tensor import layout_of, mark_input, plain
from robust_sb.swap import auditing, routes
from robust_sb.swap.batch_norm import on_own_frames
from robust_sb.swap.given import Args, Kwargs, unwrap, with_lengths
from robust_sb.swap.routes import output_frames

Followed = tuple[Any, Frames]


def follow(
    layer: Any, site: Site, frames: Frames, x: Any, /, *args: Any, **kwargs: Any
) -> Followed:
    """Call ``layer(x, *args, **kwargs)`` so that each row of ``x`` gets what it gets alone."""
    if not isinstance(x, Tensor):  # torch's Sequential hands a recurrent layer's tuple on.
        return _follow_ragged(layer, site, frames, (x, *args), kwargs)
    wanted = getattr(layer, "_time_dim", frames.dim)
    if wanted != frames.dim and wanted < x.dim() and site.exact and _is_whole(x, frames):
        frames = Frames.of(x, dim=wanted)
    route = routes.route(layer, frames.dim, x.dim()) if frames.batch_dim == 0 else routes.FOREIGN
    if route == routes.FRAME_WISE:
        return layer(x, *args, **kwargs), frames
    if route == routes.OURS or _passes_frames(layer, frames):
        return detach_frames(layer(x, *args, **kwargs, num_frames=frames), layer, frames)
    if route == routes.CHAIN:
        return _follow_chain(layer, site, frames, x)
    if route == routes.NORM and (site.exact or routes.uses_lengths(layer)):
        if routes.uses_lengths(layer) and wanted == frames.dim:
            return layer(x, num_frames=frames), frames  # Its hooks then see the padded batch.
        return follow_norm(layer, site, frames, x), frames
    if is_capturing() or not (site.exact or routes.uses_lengths(unwrap(layer))):
        return _follow_as_stock(layer, site, frames, (x, *args), kwargs)
    return _follow_ragged(layer, site, frames, (x, *args), kwargs)


def follow_all(
    links: Iterable[tuple[str, Any]], site: Site, frames: Frames, x: Any, unpack: bool = True
) -> Followed:
    """Follow named layers one after another. With ``unpack``, a tuple gives way to its first."""
    for name, layer in links:
        x, frames = follow(layer, site.child(name), frames, x)
        x = x[0] if unpack and isinstance(x, tuple) else x
    return x, frames


def follow_norm(norm: Any, site: Site, frames: Frames, x: Tensor) -> Tensor:
    """Run a batch norm that takes statistics on the rows' own frames."""
    if not norm.training:
        site.warn_shared_statistics(norm)
    return on_own_frames(norm, frames, x)


def bind(layer: Any, site: Site, frames: Frames) -> Any:
    """A function that calls ``layer`` with these frames. A ``ModuleList`` gives a list of such."""
    if isinstance(layer, torch.nn.ModuleList):
        return [bind(part, site.child(str(i)), frames) for i, part in enumerate(layer)]
    if layer is None or routes.route(layer, frames.dim) == routes.FRAME_WISE:
        return layer
    return partial(_output_of, layer, site, frames)


def attach_frames(output: object, frames: Frames) -> Any:
    """Attach the output's ``frames`` to its first tensor, for the caller to read."""
    return output if is_capturing() else with_first(output, lambda y: with_frames(y, frames))


def for_caller(output: object, num_frames: Any) -> Any:
    """The output for ``forward`` to return. It keeps its frames only if the caller passed some."""
    return output if isinstance(num_frames, Frames) or is_capturing() else plain(output)


def detach_frames(output: object, layer: Any, frames: Frames) -> Followed:
    """A layer's plain output and its frames: those that were attached, else its rule's."""
    y = None if is_capturing() else first_tensor(output)
    if y is None or (layout := layout_of(y)) is None:
        return output, frames.map(partial(output_frames, layer))
    return plain(output), _frames_in(plain(y), layout, frames)


def read_frames(output: object, x: Tensor, frames: Frames) -> Followed:
    """The plain output of a call on ragged ``x``, and the frames that it has come to carry."""
    if (y := first_tensor(output)) is None:
        return output, frames
    layout, y = layout_of(y), plain(y)
    if layout and layout.loss and y.dim() > frames.dim and len(y) == len(frames):
        # The loss of the lengths has been reported. Keep the relative ones, as stock does.
        return plain(output), Frames.of(y, frames.relative(x), dim=frames.dim)
    return plain(output), _frames_in(y, layout, frames)


def first_tensor(output: object) -> Tensor | None:
    """The first tensor in a module's output."""
    return next(tensors_in(output), None)


def with_first(output: object, change: Callable[[Tensor], Tensor]) -> Any:
    """``output``, with ``change`` applied to the tensor that it is or starts with."""
    if isinstance(output, Tensor):
        return change(output)
    leaves, spec = internals.tree_flatten(output)
    if not leaves or not isinstance(leaves[0], Tensor):
        return output
    return internals.tree_unflatten([change(leaves[0]), *leaves[1:]], spec)


def _frames_in(y: Tensor, layout: Layout | None, before: Frames) -> Frames:
    """The frames of ``y`` by its layout. With no ragged axis, every row fills the time axis."""
    if y.dim() == 0:
        return before
    dim = min(before.dim, y.dim() - 1)
    times = [axis for axis in layout.times if axis.fills_its_dim(y)] if layout else []
    if layout and times and times[0].frames:
        lone = next((d for d in range(times[0].dim) if y.size(d) == 1), 0)  # The axis of one row.
        return times[0].frames.along(times[0].dim, layout.batch.dim if layout.batch else lone)
    return Frames(
        torch.full((len(y) if y.dim() > 1 else len(before),), y.size(dim), device="cpu"), dim
    )


def _output_of(layer: Any, site: Site, frames: Frames, /, *args: Any, **kwargs: Any) -> Any:
    if "lengths" in kwargs and kwargs["lengths"] is None:  # Stock's forward has none to pass on.
        kwargs.pop("lengths")
    if not args:
        args = (kwargs.pop(next(iter(kwargs))),)
    return follow(layer, site, frames, *args, **kwargs)[0]


def _passes_frames(wrapper: Any, frames: Frames) -> bool:
    """Whether ``wrapper`` hands its arguments on as they are, to a class of ours."""
    inner = internals.wrapped_by(wrapper)
    if inner is None or isinstance(wrapper, DataParallel) or internals.is_compiled(wrapper):
        return False
    return routes.route(inner, frames.dim) == routes.OURS or _passes_frames(inner, frames)


def _is_whole(x: Tensor, frames: Frames) -> bool:
    return frames.are_all(x.size(frames.dim))


def _follow_chain(chain: Any, site: Site, frames: Frames, x: Tensor) -> Followed:
    unpack, results = not isinstance(chain, torch.nn.Sequential), []

    def forward(x: Tensor) -> Any:
        results.append(follow_all(routes.links(chain), site, frames, x, unpack))
        return results[0][0]

    watched = not torch.compiler.is_compiling() and internals.is_watched(chain)
    return internals.call_with_forward(chain, forward, x) if watched else forward(x), results[0][1]


def _follow_ragged(layer: Any, site: Site, frames: Frames, args: Args, kwargs: Kwargs) -> Followed:
    x: Any = first_tensor(args)
    args, kwargs = with_lengths(layer, args, kwargs, frames.relative(x))
    args = with_first(args, lambda x: mark_input(x, layout_for(x, frames, Scope(site.notices))))
    if internals.wrapped_by(layer) is None and not hasattr(layer, "_takes_frames"):
        output = auditing.call_foreign(layer, site, args, kwargs, "forward", False)
    else:
        output = layer(*args, **kwargs)
    return read_frames(output, x, frames)


def _follow_as_stock(
    layer: Any, site: Site, frames: Frames, args: Args, kwargs: Kwargs
) -> Followed:
    """Call a layer with no ragged tensor, as in a graph. Its ``output_frames`` gives the counts."""
    x, inner = args[0], unwrap(layer)
    if getattr(inner, "_time_dim", 1) != 1 and not site.exact:
        raise ValueError(
            f"Cannot follow lengths through {type(inner).__name__}, whose time axis is not 1. "
            "Build it with skip_transpose=False, or pass it the lengths yourself."
        )
    if site.exact and routes.route(layer) != routes.AUGMENTER:
        site.warn_captured(layer)
    args, kwargs = with_lengths(layer, args, kwargs, frames.relative(x))
    output = layer(*args, **kwargs)
    if isinstance(output, tuple) and routes.route(layer) == routes.AUGMENTER:
        return output, Frames.of(output[0], output[1], dim=frames.dim)
    after = frames.map(partial(output_frames, layer))
    if is_capturing() or x.size(frames.dim) == 0:
        return output, after
    y, size = first_tensor(output), torch.tensor([x.size(frames.dim)], device="cpu")
    expected = output_frames(layer, size).tolist()[0]
    if y is not None and y.dim() > frames.dim and y.size(frames.dim) == expected:
        return output, after
    raise ValueError(
        f"Cannot follow lengths through {type(inner).__name__}: it turned {list(x.shape)} into "
        f"{list(getattr(y, 'shape', ()))}, where {expected} frames were expected on axis "
        f"{frames.dim}. Give it a method output_frames(num_frames) that returns each row's new "
        "count, or convert the model with length_aware=True."
    )

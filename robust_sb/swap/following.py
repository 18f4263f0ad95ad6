"""Run any module on a padded batch by its route, and tell the frames of what comes out."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel

from robust_sb.compat.torch_internals import (
    call_directly,
    call_with_forward,
    is_compiled,
    is_intercepted,
    is_watched,
    wrapped_by,
)
from robust_sb.core.diagnosis import describe, is_out_of_memory
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.core.padding import extend
from robust_sb.swap import routes
from robust_sb.swap.notices import Site, lengths_are_moot
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.rows import ByRow, Padded, first_tensor
from robust_sb.swap.signatures import parameters, unwrap, with_lengths
from robust_sb.swap.statistics import on_own_frames

Followed = tuple[Any, Frames]


def follow(
    layer: Any, site: Site, frames: Frames, x: Any, /, *args: Any, **kwargs: Any
) -> Followed:
    """Call ``layer(x, *args, **kwargs)`` so that each row of ``x`` gets what it gets alone."""
    if not isinstance(x, Tensor):  # torch's Sequential hands a recurrent layer's tuple on.
        return by_row(layer, site, ((Padded(x[0], frames), *x[1:]), *args), kwargs)
    wanted = getattr(layer, "_time_dim", frames.dim)
    if wanted != frames.dim and wanted < x.dim() and site.exact and _is_whole(x, frames):
        frames = Frames.of(x, dim=wanted)
    route = routes.route(layer, frames.dim, x.dim()) if frames.batch_dim == 0 else routes.ROWS
    if route == routes.FRAME_WISE:
        return layer(x, *args, **kwargs), frames
    if route == routes.OURS:
        return layer(x, *args, **kwargs, num_frames=frames), frames_after(layer, frames)
    if route == routes.CHAIN:
        return _follow_chain(layer, site, frames, x)
    if route == routes.NORM and (site.exact or getattr(layer, "length_aware", False)):
        if getattr(layer, "length_aware", False) and wanted == frames.dim:
            return layer(x, num_frames=frames), frames  # Its hooks then see the padded batch.
        return follow_norm(layer, site, frames, x), frames
    if route == routes.WRAPPER and _passes_frames(layer, frames):
        return _follow_wrapper(layer, frames, (x, *args), kwargs)
    if route in (routes.AUGMENTER, routes.LOSS):
        return _follow_roughly(layer, frames, (x, *args), kwargs)
    if not site.exact or (route == routes.DECLARED and site.label(layer) not in site.notices.said):
        return _follow_declared(layer, site, frames, (x, *args), kwargs)
    return by_row(layer, site, (Padded(x, frames), *args), kwargs)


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
        site.say_shared_statistics(norm)
    return on_own_frames(norm, frames, x)


def bind(layer: Any, site: Site, frames: Frames) -> Any:
    """``layer``, or each one in a ``ModuleList``, with its frames given in advance."""
    if isinstance(layer, torch.nn.ModuleList):
        return [bind(part, site.child(str(i)), frames) for i, part in enumerate(layer)]
    if layer is None or routes.route(layer, frames.dim) == routes.FRAME_WISE:
        return layer
    return partial(_output_of, layer, site, frames)


def frames_after(layer: Any, frames: Frames) -> Frames:
    """The frames of what ``layer`` has just returned: as it recorded them, else by its rule."""
    recorded = frames.recorded(layer)
    return frames.map(partial(output_frames, layer)) if recorded is None else recorded


def output_frames(layer: Any, num_frames: Tensor) -> Tensor:
    """The counts that ``layer`` declares, without running it. One that is silent keeps them."""
    layer = unwrap(layer)
    if hasattr(layer, "output_frames"):
        return layer.output_frames(num_frames)
    if isinstance(layer, torch.nn.Module) and routes.rule_of(type(layer)) == routes.CHAIN:
        for _, link in routes.links(layer):
            num_frames = output_frames(link, num_frames)
    return num_frames


def by_row(layer: Any, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Followed:
    """Run ``layer`` row by row on its ``Padded`` arguments, or else batched, saying why."""
    padded = _first_padded((*args, *kwargs.values()))
    if routes.holds_batch_statistics(layer):
        if not _is_whole(padded.tensor, padded.frames):
            site.say_batch_statistics(layer)
            args = tuple(_zeroed(value) for value in args)
        elif not layer.training:
            site.say_shared_statistics(layer)
    elif is_capturing():
        site.say_captured(layer)
    else:
        full = torch.ones(len(padded.frames), device=padded.tensor.device)
        call = ByRow(layer, *with_lengths(layer, args, kwargs, full))
        try:
            with lengths_are_moot():
                result = call.run()
        except RuntimeError as error:
            if is_out_of_memory(error) or not call.is_padded:
                raise
            site.say(
                f"{site.path} stays batched",
                f"{site.label(layer)} cannot run row by row ({describe(error)[:200]}), so it stays "
                "batched and may read the padding. Let it take any number of frames, or give its "
                "forward a `lengths` argument and mask the padding.",
            )
        else:
            if call.is_padded:
                site.say_by_row(layer)
            if call.extended:
                message = f"needs {call.extended} frames, so shorter rows are extended with zeros."
                site.say("fallback", f"{site.label(layer)} {message}")
            return result
    plain = {name: _unmarked(value) for name, value in kwargs.items()}
    call_batched = partial(_follow_roughly, layer, padded.frames, _unmarked(args), plain)
    if is_capturing():
        return call_batched(padded.tensor)
    with lengths_are_moot():
        return call_batched(padded.tensor)


def estimate(x: Tensor, frames: Frames, y: Tensor | None) -> Frames:
    """The frames of ``y`` if each row's share of the time axis is what it was in ``x``."""
    size = x.size(frames.dim)
    if y is None or y.dim() == 0 or is_capturing():
        return frames
    if y.dim() > frames.dim and y.size(frames.dim) == size:
        return frames
    if y.shape[1:].count(size) == 1:
        return frames.along(y.shape.index(size, 1))
    if y.dim() <= max(frames.dim, 2 - (x.dim() == 2)):  # Time has been pooled away.
        return Frames.of(y, dim=y.dim() - 1)
    return frames.map(lambda counts: -(-counts * y.size(frames.dim) // max(size, 1)))


def _output_of(layer: Any, site: Site, frames: Frames, /, *args: Any, **kwargs: Any) -> Any:
    if "lengths" in kwargs and kwargs["lengths"] is None:  # Stock's forward has none to pass on.
        kwargs.pop("lengths")
    if not args:
        args = (kwargs.pop(next(iter(kwargs))),)
    return follow(layer, site, frames, *args, **kwargs)[0]


def _is_whole(x: Tensor, frames: Frames) -> bool:
    return frames.are_all(x.size(frames.dim))


def _first_padded(values: Any) -> Any:
    for value in values:
        found = _first_padded(value) if isinstance(value, tuple) else value
        if isinstance(found, Padded):
            return found
    return None


def _zeroed(value: Any) -> Any:
    """What lay in the padding would stay in the running statistics."""
    if isinstance(value, Padded) and value.frames.batch_dim == 0:
        return Padded(value.frames.fill(value.tensor), value.frames)
    return value


def _unmarked(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_unmarked(item) for item in value])
    return value.tensor if isinstance(value, Padded) else value


def _follow_chain(chain: Any, site: Site, frames: Frames, x: Tensor) -> Followed:
    unpack, results = not isinstance(chain, torch.nn.Sequential), []

    def forward(x: Tensor) -> Any:
        results.append(follow_all(routes.links(chain), site, frames, x, unpack))
        return results[0][0]

    watched = not torch.compiler.is_compiling() and is_watched(chain)
    return call_with_forward(chain, forward, x) if watched else forward(x), results[0][1]


def _passes_frames(wrapper: Any, frames: Frames) -> bool:
    """Whether the module inside takes ``num_frames``, as ours and the intercepted ones do."""
    inner: Any = wrapped_by(wrapper)
    if wrapped_by(inner) is not None:
        return _passes_frames(inner, frames)
    if routes.rule_of(type(inner)) == routes.OURS:
        return routes.route(inner, frames.dim) == routes.OURS
    return is_intercepted(inner) and not is_capturing() and not is_compiled(wrapper)


def _follow_wrapper(wrapper: Any, frames: Frames, args: Any, kwargs: Any) -> Followed:
    inner = unwrap(wrapper)
    call = partial(call_directly, wrapper) if is_intercepted(wrapper) else wrapper
    if isinstance(wrapper, DataParallel) and len(wrapper.device_ids) > 1:
        replicas: Any = Proxy(wrapper, parallel_apply=partial(_follow_replicas, wrapper, frames))
        call = partial(type(wrapper).forward, replicas)
    # A graph takes a tensor. It would be compiled anew for each object that holds other counts.
    counts = frames.on(args[0].device) if is_compiled(wrapper) else frames
    return call(*args, **kwargs, num_frames=counts), frames_after(inner, frames)


def _follow_replicas(
    wrapper: DataParallel[Any], frames: Frames, replicas: Any, inputs: Any, kwargs: Any
) -> list[Any]:
    """Give each replica its share of the frames, and make their outputs equally long."""
    counts = frames.counts.split([len(args[0]) for args in inputs])
    shares = [Frames(share, frames.dim) for share in counts]
    kwargs = [{**rest, "num_frames": share} for rest, share in zip(kwargs, shares, strict=False)]
    outputs = wrapper.parallel_apply(replicas, inputs, kwargs)
    found = [frames_after(unwrap(part), own) for part, own in zip(replicas, shares, strict=True)]
    dim = next((own.dim for own in found if own.dim != frames.dim), frames.dim)
    frames.record(unwrap(wrapper), Frames(torch.cat([own.counts.cpu() for own in found]), dim))
    if not isinstance(outputs[0], Tensor):
        return outputs
    return [extend(y, dim, max(other.size(dim) for other in outputs)) for y in outputs]


def _follow_roughly(
    layer: Callable[..., Any], frames: Frames, args: Any, kwargs: Any, x: Tensor | None = None
) -> Followed:
    """Run batched. An augmenter may return its own lengths, and more rows than it got."""
    x = args[0] if x is None else x
    args, kwargs = with_lengths(layer, args, kwargs, frames.relative(x))
    output = layer(*args, **kwargs)
    if isinstance(output, tuple) and routes.route(layer) == routes.AUGMENTER:
        return output, Frames.of(output[0], output[1], dim=frames.dim)
    return output, estimate(x, frames, output if is_capturing() else first_tensor(output))


def _follow_declared(layer: Any, site: Site, frames: Frames, args: Any, kwargs: Any) -> Followed:
    """Run batched, on the word of a layer that takes lengths or tells its output's frames."""
    x, inner = args[0], unwrap(layer)
    if getattr(inner, "_time_dim", 1) != 1 and not site.exact:
        raise ValueError(
            f"Cannot follow lengths through {type(inner).__name__}, whose time axis is not 1. "
            "Build it with skip_transpose=False, or pass it the lengths yourself."
        )
    is_aware = getattr(inner, "length_aware", False)
    if is_aware and (not hasattr(inner, "_site") or "num_frames" in parameters(layer)):
        output = layer(*args, **kwargs, num_frames=frames.on(x.device))
    else:
        given, named = with_lengths(layer, args, kwargs, frames.relative(x))
        output = layer(*given, **named)
    after = frames.map(partial(output_frames, layer))
    if is_capturing() or x.size(frames.dim) == 0:
        return output, after

    y, size = first_tensor(output), torch.tensor([x.size(frames.dim)], device="cpu")
    expected = output_frames(layer, size).tolist()[0]
    if y is not None and y.dim() > frames.dim and y.size(frames.dim) == expected:
        return output, after
    if site.exact and not hasattr(inner, "output_frames"):  # From now on it goes there at once.
        return by_row(layer, site, (Padded(x, frames), *args[1:]), kwargs)
    raise ValueError(
        f"Cannot follow lengths through {type(inner).__name__}: it turned {list(x.shape)} into "
        f"{list(getattr(y, 'shape', ()))}, where {expected} frames were expected on axis "
        f"{frames.dim}. Give it a method output_frames(num_frames) that returns each row's new "
        "count, or convert the model with length_aware=True."
    )

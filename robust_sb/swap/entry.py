"""Where carried lengths enter a module: they come off its input, and new ones go on its output.

Our layers do this in ``__call__``. Modules of other classes are intercepted by ``convert``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import (
    call_directly,
    is_intercepted,
    tree_flatten,
    tree_unflatten,
)
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.swap import routes
from robust_sb.swap.cargo import Lost, Ride, Shares, Whole, carry, lengths_of, marked
from robust_sb.swap.carrier import Carrier, mark, plain
from robust_sb.swap.following import by_row, estimate, follow, frames_after, output_frames
from robust_sb.swap.notices import Site, lengths_are_moot
from robust_sb.swap.rows import Padded, first_tensor
from robust_sb.swap.signatures import given_lengths, parameters, unwrap

# Lengths that a recipe scaled from the waveform's are at most this many frames off.
STALE_FRAMES = 2


def forward_with_lengths(module: Any, x: Tensor, lengths: Any) -> tuple[Tensor, Any]:
    """Call any module on a padded batch, and return its output and that one's relative lengths.

    They are exact if the module is length-aware, also inside DDP. Any other module gets no lengths
    and they stay as they were, as in SpeechBrain's recipes.

    Example
    -------
    >>> from robust_sb import Conv1d
    >>> conv = Conv1d(4, 3, in_channels=2, stride=2, length_aware=True)
    >>> forward_with_lengths(conv, torch.ones(2, 10, 2), [1.0, 0.3])[1]
    tensor([1.0000, 0.4000])
    """
    inner = unwrap(module)
    is_aware = getattr(inner, "length_aware", False)
    if is_aware and is_capturing():  # A graph holds no carriers.
        return inner.forward_with_lengths(x, lengths)
    is_aware = is_aware or is_intercepted(module)
    y = module(carry(x, lengths, getattr(inner, "_time_dim", 1)) if is_aware else x)
    y = y[0] if isinstance(y, tuple) else y
    return (plain(y), lengths_of(y)) if is_aware else (y, lengths)


def has_carrier(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument carries lengths."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Carrier) and not isinstance(value.cargo, Shares):
            return True
    return False


def intercepted(site: Site, is_outermost: bool, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call of a module that has no class of ours. Like ours, it takes ``num_frames``."""
    frames = kwargs.get("num_frames")
    if isinstance(frames, Frames) and routes.rule_of(type(module)) != routes.OURS:
        del kwargs["num_frames"]
        output, after = follow(module, site, frames, *args, **kwargs)
        frames.record(unwrap(module), after)
        return output
    if has_carrier(args, kwargs):
        return enter(module, site, args, kwargs)
    x = args[0] if args and is_outermost else None
    if isinstance(x, Tensor) and x.is_floating_point() and not _gets_lengths(module, args, kwargs):  # noqa: SIM102
        if routes.route(module) in (routes.ROWS, routes.STATISTICS, routes.NORM):
            site.say_no_lengths(module, x)
    return call_directly(module, *args, **kwargs)


def enter(
    module: Any,
    site: Site,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    method: Callable[..., Any] | None = None,
) -> Any:
    """Call ``module``, or a ``method`` of one of ours, with arguments that carry lengths."""
    if not args and (name := parameters(method or module)[0]) in kwargs:
        args = (kwargs.pop(name),)
    carriers = [a for a in (*args, *kwargs.values()) if has_carrier((a,), {})]
    x, cargo = plain(carriers[0]), carriers[0].cargo
    inner, call = unwrap(module), method or module
    frames = _frames_of(x, cargo, given_lengths(call, args, kwargs), inner)
    route = routes.route(inner, getattr(inner, "_time_dim", frames.dim if frames else 1), x.dim())

    if route in (routes.DECLARED, routes.LOSS) and _may_see_carriers(inner):
        output = call_directly(module, *args, **kwargs)
        y = first_tensor(output)
        if route == routes.LOSS or not isinstance(getattr(y, "cargo", None), Lost) or not frames:
            return output
        after = estimate(x, frames, plain(y))
        if hasattr(inner, "output_frames"):
            after = frames.map(partial(output_frames, inner))
        return _mark_first(plain(output), partial(marked, frames=after, ledger=_ledger(cargo)))

    is_first = bool(args) and args[0] is carriers[0]
    is_aware = site.exact or route == routes.OURS
    if frames is None or not is_aware or (route != routes.ROWS and not is_first):
        return _enter_without_lengths(module, site, call, route, cargo, x, plain((args, kwargs)))

    if route == routes.ROWS and inner is module:
        named = {name: _as_padded(value) for name, value in kwargs.items()}
        given = [Padded(x, frames) if a is carriers[0] else _as_padded(a) for a in args]
        named |= {name: Padded(x, frames) for name in kwargs if kwargs[name] is carriers[0]}
        output, after = by_row(module, site, tuple(given), named)
    elif method is not None:
        output = method(*plain(args), **plain(kwargs), num_frames=frames)
        after = frames_after(module, frames)
    else:
        output, after = follow(module, site, frames, *plain(args), **plain(kwargs))
    ledger = _ledger(cargo)
    if route == routes.AUGMENTER and isinstance(output, tuple):
        output = (output[0], mark(output[1], Shares(ledger, len(after))), *output[2:])
    return _mark_first(output, partial(marked, frames=after, ledger=ledger))


def _enter_without_lengths(
    module: Any, site: Site, call: Any, route: str, cargo: Any, x: Tensor, arguments: Any
) -> Any:
    args, kwargs = arguments
    if isinstance(cargo, Ride):
        reason = "takes no lengths there" if site.exact else "is not length-aware"
        cargo = Lost(f"{site.label(module)}, which {reason}")
    elif isinstance(cargo, Lost) and site.exact and route != routes.FRAME_WISE:  # noqa: SIM102
        if route != routes.AUGMENTER and not _gets_lengths(call, args, kwargs):
            site.say_no_lengths(module, x, cargo.where)
    with lengths_are_moot():
        return _mark_first(call(*args, **kwargs), partial(mark, cargo=cargo))


def _frames_of(x: Tensor, cargo: Any, lengths: Any, module: Any) -> Frames | None:
    """The carried frames, unless the caller passes other lengths than the batch's own."""
    dim = min(getattr(module, "_time_dim", 1), x.dim() - 1)
    frames = Frames.of(x, dim=dim) if isinstance(cargo, Whole) else getattr(cargo, "frames", None)
    is_stale = isinstance(lengths, Carrier) and frames is not None
    if lengths is None or is_stale or len(lengths) != len(x):
        return frames
    given = Frames.of(x, lengths, dim=frames.dim if frames else dim)
    if frames is None or (given.counts - frames.counts.cpu()).abs().max() > STALE_FRAMES:
        return given
    return frames


def _may_see_carriers(module: Any) -> bool:
    """Code that takes lengths is left to do its work, and its own layers take the lengths off."""
    return routes.rule_of(type(module)) in (routes.DECLARED, routes.LOSS) and not hasattr(
        module, "_time_dim"
    )


def _gets_lengths(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not torch.compiler.is_compiling() and given_lengths(callee, args, kwargs) is not None


def _ledger(cargo: Any) -> Any:
    return getattr(cargo, "ledger", {})


def _as_padded(value: Any) -> Any:
    cargo = value.cargo if isinstance(value, Carrier) else None
    return Padded(plain(value), cargo.frames) if isinstance(cargo, Ride) else plain(value)


def _mark_first(output: Any, with_cargo: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return with_cargo(output)
    leaves, spec = tree_flatten(output)
    if not leaves or not isinstance(leaves[0], Tensor):
        return output
    return tree_unflatten([with_cargo(leaves[0]), *leaves[1:]], spec)

"""Where a ragged tensor enters a module.

A class of ours takes it off in ``__call__``, and puts new lengths on its output. ``convert``
intercepts the calls of other modules, and sends them down the ladder.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import call_directly, is_intercepted, never_compiled
from robust_sb.core.context import is_extending
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import Lengths, as_tensor, counts_in_mask, is_capturing
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import LostLengths, Scope, Site, suppress_length_warnings
from robust_sb.ragged.relative import are_own, carry, layout_for
from robust_sb.ragged.tensor import holds_ragged, layout_of, mark, mark_input, plain
from robust_sb.swap import auditing, given, routes
from robust_sb.swap.defaults import CHOICE, OFF, UNSET, choice_of
from robust_sb.swap.following import detach_frames, first_tensor, read_frames, with_first
from robust_sb.swap.given import Args, Function, Kwargs


def forward_with_lengths(
    module: torch.nn.Module, x: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """Call any module on a padded batch, and return its output and that one's relative lengths.

    They are exact for a converted module, also inside DDP, unless it has ``length_aware=False``.
    Any other module gets no lengths and they stay as they were, as in SpeechBrain's recipes.

    Example
    -------
    >>> from robust_sb import Conv1d
    >>> conv = Conv1d(4, 3, in_channels=2, stride=2, length_aware=True)
    >>> forward_with_lengths(conv, torch.ones(2, 10, 2), [1.0, 0.3])[1]
    tensor([1.0000, 0.4000])
    """
    inner = given.unwrap(module)
    is_converted = any(is_intercepted(m) and choice_of(m) != OFF for m in (inner, module))
    if (is_ours := routes.uses_lengths(inner)) or is_converted:
        # A graph holds no ragged tensor, so no wrapper could hand the lengths on.
        return output_and_lengths(inner if is_ours and is_capturing() else module, x, lengths)
    y = module(x)
    return y[0] if isinstance(y, tuple) else y, as_tensor(lengths)


def output_and_lengths(
    module: Any, x: Tensor, lengths: Lengths, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """``forward_with_lengths`` of a converted module, as the function and as our layers' method."""
    outer = None if is_capturing() else layout_of(x)
    outer = outer if outer and outer.scope.is_audited else None  # Its output must keep its lengths.
    x, lengths = plain(x), plain(lengths)
    if hasattr(type(module), "_follow"):
        output, frames = module._follow(module._frames_of(x, lengths, None), x, **kwargs)
    else:  # They are carried, since its own argument for lengths may take counts.
        frames = Frames.of(x, lengths, dim=getattr(given.unwrap(module), "_time_dim", 1))
        ragged = _within(outer, frames, x) if outer else carry(x, lengths, frames.dim)
        output, frames = read_frames(module(ragged), x, frames)
    y = output[0] if isinstance(output, tuple) else output
    first = y if is_capturing() else first_tensor(y)
    if first is None or first.dim() <= frames.dim:
        return y, as_tensor(lengths)
    return with_first(y, partial(_within, outer, frames)) if outer else y, frames.relative(first)


def _within(outer: Layout, frames: Frames, x: Tensor) -> Tensor:
    return mark_input(x, layout_for(x, frames, outer.scope, outer.rows))


def intercepted(
    site: Site, is_outermost: bool, module: object, /, *args: Any, **kwargs: Any
) -> Any:
    """What ``convert`` puts in place of the call of a module that has no class of ours."""
    if is_capturing() or is_extending() or holds_ragged((args, kwargs)):
        return _forward(site, is_outermost, module, *args, **kwargs)
    return _at_any_length(module, site, partial(_forward, site, is_outermost), args, kwargs)


def intercepted_method(site: Site, name: str, module: object, /, *args: Any, **kwargs: Any) -> Any:
    """The call of a method such as ``encode``, in a module that has no class of ours."""
    if is_capturing() or is_extending() or holds_ragged((args, kwargs)):
        return _method(site, name, module, *args, **kwargs)
    return _at_any_length(module, site, partial(_method, site, name), args, kwargs, name)


@never_compiled
def _at_any_length(
    module: object, site: Site, run: Function, args: Args, kwargs: Kwargs, method: str = "forward"
) -> Any:
    names = given.parameters_of(module, method)
    return auditing.at_any_length(module, site, partial(run, module), names, (args, kwargs))


def _forward(site: Site, is_outermost: bool, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    choice = getattr(module, CHOICE, None)
    if choice != OFF and holds_ragged((args, kwargs)):
        return _call_foreign(module, site, args, kwargs, "forward", is_outermost)
    if choice in (OFF, UNSET):
        return call_directly(module, *args, **kwargs)
    if not is_capturing() and (
        given.takes_lengths(type(module)) or given.names_for_lengths(tuple(kwargs))
    ):
        return _call_foreign(module, site, args, kwargs, "forward", is_outermost)
    x = args[0] if args and is_outermost else None
    if isinstance(x, Tensor) and x.is_floating_point() and routes.route(module) == routes.FOREIGN:
        if is_capturing() and given.takes_lengths(type(module)) and len(args) + len(kwargs) > 1:
            site.warn_captured(module)
        site.warn_no_lengths(module, x)
        if not is_capturing() and x.shape[:1] == (1,):  # Its layers may get its chunks as rows.
            with suppress_length_warnings():
                return call_directly(module, *args, **kwargs)
    return call_directly(module, *args, **kwargs)


def _method(site: Site, name: str, module: object, /, *args: Any, **kwargs: Any) -> Any:
    choice = getattr(module, CHOICE, None)
    if choice == OFF or ((is_capturing() or choice == UNSET) and not holds_ragged((args, kwargs))):
        return getattr(type(module), name)(module, *args, **kwargs)
    return _call_foreign(module, site, args, kwargs, name, False)


@never_compiled
def _call_foreign(*args: Any) -> Any:
    return auditing.call_foreign(*args)


@never_compiled
def enter(
    module: Any,
    site: Site,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    method: Callable[..., Any] | None = None,
) -> Any:
    """Call a class of ours, or its ``method``, with arguments that hold a ragged tensor."""
    callee = method or module
    if not args and (name := given.parameters(callee)[0]) in kwargs:
        args = (kwargs.pop(name),)
    x: Any = args[0] if args else None
    layout, x = layout_of(x), plain(x)
    is_aware = routes.takes_frames(module, method) and x.dim() > module._time_dim
    frames = _frames_of(module, callee, x, layout, args, kwargs) if is_aware else None
    if frames:
        scope = layout.scope if layout else Scope(site.notices)
        scope = scope if scope.is_audited else scope.under(site.notices)
        scope.may_read_padding = True  # On plain tensors, this layer would get no exact counts.
        args, kwargs = plain((args, kwargs))
        if given.given_lengths(callee, args, kwargs) is not None:
            args, kwargs = given.with_lengths(callee, args, kwargs, frames.relative(x))
        output, after = detach_frames(
            callee(*args, **kwargs | {"num_frames": frames}), module, frames
        )
        rows = layout.rows if layout else ()
        return with_first(output, lambda y: mark_input(y, _after(y, frames, x, after, scope, rows)))
    if site.exact and method is None and (layout is None or not layout.loss):
        return auditing.call_foreign(module, site, args, kwargs, "forward", False)

    if layout and layout.loss and site.exact:
        site.warn_lost(layout.scope, layout.loss)
    elif layout and layout.is_padded and not routes.is_frame_wise(module, x, layout):
        reason = "takes no lengths there" if site.exact else "is not length-aware"
        place = f"{site.label(module)}, which {reason}"
        message = f"The lengths were lost at {place}. Put them on again with robust_sb.carry."
        layout = Layout(layout.scope, loss=LostLengths(place, message, False))
    with suppress_length_warnings():
        return with_first(callee(*plain(args), **plain(kwargs)), partial(mark, layout=layout))


def _frames_of(
    module: Any, callee: Any, x: Tensor, layout: Layout | None, args: Args, kwargs: Kwargs
) -> Frames | None:
    """Explicit lengths, else the carried ones. None if ``module`` cannot take those."""
    dim = module._time_dim
    carried = layout and layout.frames(x)
    if layout and layout.times and not (carried and (carried.dim, carried.batch_dim) == (dim, 0)):
        return None
    if kwargs.get("num_frames") is not None:
        return Frames.of(x, None, plain(kwargs["num_frames"]), dim)
    lengths, is_known = given.given_lengths(callee, args, kwargs), bool(layout and not layout.loss)
    if lengths is not None and not (layout and is_known and are_own(lengths, layout)):
        return Frames.of(x, plain(lengths), dim=dim)
    named = dict(zip(given.parameters(callee), args, strict=False)) | kwargs
    for name in ("src_key_padding_mask", "attention_mask"):
        mask = plain(named.get(name))
        is_of_x = mask is not None and mask.shape == (len(x), x.size(dim))
        counts = counts_in_mask(mask) if is_of_x else None
        if counts and not (carried and counts == carried.tolist()):
            return Frames(torch.tensor(counts, device="cpu"), dim)
    return carried or (Frames.of(x, dim=dim) if is_known else None)


def _after(
    y: Tensor, frames: Frames, x: Tensor, after: Frames, scope: Scope, rows: tuple[int, ...]
) -> Layout:
    if not rows and frames.are_all(x.size(frames.dim)):
        return Layout(scope)
    return Layout.of(y, after, scope, rows)

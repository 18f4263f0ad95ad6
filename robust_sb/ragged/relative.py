"""Putting lengths on a tensor, reading them, and keeping a batch's relative lengths exact."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import Context, copy_context
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import tree_leaves, tree_map, wrap_checkpointed_functions
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import Lengths, as_tensor, check_rows, on_host, upload
from robust_sb.ragged.constants import CONSTANTS
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import UNOWNED, Notices, Scope, are_length_warnings_off
from robust_sb.ragged.operation import Operation
from robust_sb.ragged.sizes import for_rows
from robust_sb.ragged.tensor import Ragged, layout_of, mark, mark_in_place, mark_input, plain

COPIES = "to cpu cuda clone detach data contiguous pin_memory share_memory"
COPIES += " float double half bfloat16 type_as"
_MOVES = frozenset(
    """getitem unbind cat concat concatenate stack repeat repeat_interleave unsqueeze squeeze view
    reshape flatten index_select chunk split""".split()  # noqa: SIM905
)


def carry(
    x: Tensor,
    lengths: Lengths | None = None,
    dim: int = 1,
    *,
    num_frames: Tensor | Sequence[int] | None = None,
    strict: bool = False,
) -> Tensor:
    """Put relative ``lengths`` or integer ``num_frames`` on a padded batch, along axis ``dim``.

    They then go through any operator and module, and each row gets what it gets alone. Where that
    cannot be done, a warning names the line. With ``strict``, that is an ``InexactError``.

    Example
    -------
    >>> x = carry(torch.ones(2, 10, 2), num_frames=[10, 3])
    >>> lengths_of(x[:, ::2]) * 5, plain(x.sum(1))
    (tensor([5., 2.]), tensor([[10., 10.],
            [ 3.,  3.]]))
    """
    if lengths is not None and num_frames is not None:
        raise ValueError("carry takes either lengths, from 0 to 1, or num_frames, and not both.")
    if num_frames is not None:
        lengths = _as_lengths(on_host(plain(as_tensor(num_frames))), plain(x), dim)
    notices = Notices(strict=True) if strict else UNOWNED
    y: Any = carry_both(x, lengths, notices, dim + x.dim() * (dim < 0))[0]
    y.row_layout.scope.is_from_carry = True
    return y


def _as_lengths(counts: Tensor, x: Tensor, dim: int) -> Tensor:
    check_rows("num_frames", counts, len(x))
    for row, count in enumerate(counts.tolist()):
        if not 0 <= count <= x.size(dim) or count % 1:
            raise ValueError(
                f"num_frames[{row}] is {count}, but it must be a whole number from 0 to "
                f"{x.size(dim)}, the size of axis {dim}. If time is another axis, pass it as dim."
            )
    return counts.double() / max(x.size(dim), 1)


def carry_both(
    x: Tensor, lengths: Any, notices: Notices = UNOWNED, dim: int = 1
) -> tuple[Tensor, Any]:
    """``carry``, and the lengths in a form that stays exact for all that is made of ``x``."""
    x, lengths = plain(x), plain(as_tensor(lengths))
    frames = Frames.of(x, lengths, dim=dim)
    scope = Scope(notices, None if lengths is None else on_host(lengths).tolist())
    layout = layout_for(x, frames, scope)
    return mark_input(x, layout), lengths if lengths is None else mark_lengths(lengths, layout)


def layout_for(x: Tensor, frames: Frames, scope: Scope, rows: tuple[int, ...] = ()) -> Layout:
    """The layout of a tensor that has had none. With no padding, its axes need no following."""
    if frames.dim >= x.dim() or frames.are_all(x.size(frames.dim)):
        return Layout(scope)
    keep_layouts_in_checkpoints()
    return Layout.of(x, frames, scope, rows)


def with_frames(x: Tensor, frames: Frames, notices: Notices = UNOWNED) -> Tensor:
    """A ragged view of a plain ``x``, which has its axes even if no row is padded."""
    return mark(x, Layout.of(x, frames, Scope(notices)))


def own_frames(x: Tensor, lengths: Any = None, dim: int = 1) -> Frames:
    """The frames on axis ``dim`` of ``x``: by relative ``lengths``, else carried, else all."""
    layout, x = layout_of(x), plain(x)
    if layout and (frames := layout.frames(x)) and (lengths is None or are_own(lengths, layout)):
        return frames.along(dim)
    return Frames.of(x, plain(lengths), dim=dim)


def mark_lengths(lengths: Tensor, layout: Layout) -> Tensor:
    """Mark ``lengths`` as those of the rows of ``layout``."""
    rows = layout.rows or tuple(range(len(lengths)))
    return mark(lengths, Layout(layout.scope, rows), torch.arange(len(lengths), device="cpu"))


def lengths_of(x: Tensor) -> Tensor:
    """The relative lengths that ``x`` carries, which round to exact frame counts."""
    layout = layout_of(x)
    if layout is None or layout.loss:
        cause = f"They were lost at {layout.loss.place}." if layout and layout.loss else ""
        raise ValueError(
            f"This tensor carries no lengths. {cause or 'It never had any.'} Put them on with "
            "robust_sb.carry."
        )
    if not layout.times:
        return torch.ones(len(layout.rows) if layout.batch else len(x), device=x.device)
    axis = min(layout.times, key=lambda axis: axis.dim)
    assert axis.frames is not None
    return axis.frames.along(0).relative(plain(x).new_empty(axis.size, 0))


def are_own(lengths: Any, layout: Layout) -> bool:
    """Whether relative ``lengths`` are the ones that the batch began with.

    Recipes pass the waveform's lengths to every later stage, where they are often a frame off. The
    tensor's own counts then apply. Any other lengths are taken at their word.
    """
    is_mixed = min(layout.rows, default=0) < 0
    if isinstance(lengths, Ragged) and lengths.row_index is not None:
        return not is_mixed or lengths.row_layout.rows == layout.rows
    first = layout.scope.lengths
    if first is None or is_mixed or max(layout.rows, default=0) >= len(first):
        return False
    own = [first[row] for row in layout.rows] or first
    given = on_host(plain(lengths)).flatten().tolist()
    return len(given) == len(own) and all(
        abs(a - b) < 1e-7 for a, b in zip(given, own, strict=True)
    )


def unwrap_ragged(x: Tensor, lengths: Any) -> tuple[Tensor, Any]:
    """A plain ``[batch, time, ...]`` tensor, and ``lengths`` made exact if they are its own."""
    layout = layout_of(x)
    frames = layout and layout.frames(plain(x))
    if layout and frames and frames.dim == 1 and lengths is not None and are_own(lengths, layout):
        lengths = frames.relative(plain(x))
    return plain(x), plain(lengths)


def run_on_lengths(op: Operation) -> Any:
    """An operator whose only ragged arguments are relative lengths.

    SpeechBrain finds frame counts as ``lengths * x.size(1)``, and that product is made exact.
    """
    y = op.run()
    given = [x for x in op.tensors if isinstance(x, Ragged)]
    if not given or not isinstance(y, Tensor | tuple):
        return y
    lengths: Any = given[0]
    layout = lengths.row_layout
    if op.is_in_place:
        if op.args[0] is lengths:  # Its values are no longer the batch's.
            mark_in_place(lengths, Layout(layout.scope))
    elif op.name in ("mul", "rmul") and op.sizes and isinstance(y, Tensor):
        rows = tuple(layout.rows[place] for place in lengths.row_index.flatten().tolist())
        if set(rows) <= set(op.sizes[0].rows):
            counts = torch.tensor(for_rows(op.sizes[0], rows), device="cpu")
            return upload(counts.view(y.shape).to(y.dtype), y.device)
    elif op.name in COPIES.split() and op.args[0] is lengths and isinstance(y, Tensor):
        return mark(y, layout, lengths.row_index) if y.is_floating_point() else y
    elif op.name in _MOVES and all(x.row_layout.rows == layout.rows for x in given):
        is_unmixed = op.name in ("getitem", "index_select") or len(given) == len(op.tensors)
        return _moved(op, y, layout) if is_unmixed else y
    return y


def _moved(op: Operation, y: Any, layout: Layout) -> Any:
    """Repeat the operator on the entries' places, to see where each went."""

    def place(value: object) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.cpu() if getattr(value, "row_index", None) is None else value.row_index  # type: ignore[attr-defined]

    places = op.run(place)
    if isinstance(y, Tensor):
        return mark(y, layout, places)
    return tuple(mark(part, layout, own) for part, own in zip(y, places, strict=True))


@cache
def keep_layouts_in_checkpoints() -> None:
    """Patch activation checkpoints, so that ragged inputs are ragged again when recomputed.

    Where hooks pack saved tensors, as a second checkpoint or ``save_on_cpu`` does, torch gives them
    back plain. The recomputation also needs our context variables as they were.
    """
    wrap_checkpointed_functions(_keeping_layouts)


def _keeping_layouts(function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    marks = [(x.row_layout, x.row_index) if isinstance(x, Ragged) else (None,) for x in tensors]
    if not (any(m[0] for m in marks) or are_length_warnings_off()):
        return function
    made = constants.made if (constants := CONSTANTS.get()) else {}
    known = [(marked, made.get(id(x))) for marked, x in zip(marks, tensors, strict=True)]
    return partial(_recompute, function, known, copy_context())


def _recompute(
    function: Callable[..., Any], known: Any, context: Context, /, *args: Any, **kwargs: Any
) -> Any:
    rest, constants = iter(known), context.get(CONSTANTS)

    def restored(x: Tensor) -> Tensor:
        marked, made = next(rest)
        if constants and made:
            constants.made[id(x)] = x, made[1], made[2]
        return mark(x, *marked)

    args, kwargs = tree_map(lambda x: restored(x) if isinstance(x, Tensor) else x, (args, kwargs))
    with constants if constants and constants is not CONSTANTS.get() else nullcontext():
        return context.copy().run(function, *args, **kwargs)

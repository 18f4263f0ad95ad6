"""How one operator runs on ragged tensors: by its rule, else row by row, else as on stock."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import as_plain_tensors, never_compiled, tree_leaves
from robust_sb.core.diagnosis import describe, is_out_of_memory
from robust_sb.core.indices import checking_indices
from robust_sb.ragged import rules
from robust_sb.ragged.joining import NotByRowError, joined_like
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.means import run_on_means
from robust_sb.ragged.notices import InexactError, line_of, users_frame
from robust_sb.ragged.operation import (
    RULES,
    TAKE_SIZES,
    LostError,
    Operation,
    UnevenError,
    finite_in_padding,
    name_of,
    rule_for,
    with_scratch,
)
from robust_sb.ragged.relative import run_on_lengths
from robust_sb.ragged.sizes import PaddedSize
from robust_sb.ragged.tensor import Ragged, layout_of, mark, mark_in_place, plain

_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These read nothing but a tensor's type, device or history, so what they return has no layout.
_BLIND = frozenset(
    """dim ndim dtype device requires_grad is_cuda is_cpu is_meta is_nested is_sparse layout len
    is_floating_point is_complex is_contiguous numel stride grad grad_fn base set
    new new_tensor""".split()  # noqa: SIM905
)
_ARITHMETIC = frozenset("add radd sub rsub mul rmul div truediv rdiv rtruediv pow".split())  # noqa: SIM905
_SHARING = frozenset(["add", "sub", "mul"])  # With a weight, these take the quick way too.
_CUTS = frozenset(["getitem", "setitem", "narrow", "select"])
_USE_AN_OPERATOR = "An operator such as x.mean(1) knows each row's own count."


def run_operator(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What ``Ragged.__torch_function__`` does."""
    if (name := _pointwise_name(function)) and (
        y := _pointwise_fast_path(name, function, args, kwargs)
    ) is not None:
        return y
    if function in _BACKWARD:
        return _differentiate(function, args, kwargs)
    if isinstance(out := kwargs.get("out"), Tensor):
        y = run_operator(function, args, {k: v for k, v in kwargs.items() if k != "out"})
        with as_plain_tensors():
            return run_operator(Tensor.copy_, (out.resize_(y.shape), y), {})
    with as_plain_tensors():
        op = Operation(function, args, kwargs)
        if op.name in _BLIND:
            return op.run()
        if not op.ragged:
            return run_on_lengths(op)
        return run_on_means(op, _run) if any(x.own_mean for x in op.ragged) else _run(op)


@lru_cache(4096)
def _pointwise_name(function: Callable[..., Any]) -> str | None:
    name, is_in_place = name_of(function)
    return name if not is_in_place and name != "where" and rule_for(name) is RULES["add"] else None


def _pointwise_fast_path(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """The pointwise rule, for most calls: where the result has the first argument's layout."""
    x = args[0] if args else None
    if not isinstance(x, Ragged) or x.row_index is not None or x.own_mean or kwargs.get("inplace"):
        return None
    layout, inputs, is_shared = x.row_layout, [x], False
    with as_plain_tensors():
        for other in (*args[1:], *kwargs.values()):
            if isinstance(other, Ragged):
                own = layout_of(other)
                is_alike = own is layout or (own == layout and other.shape == x.shape)
                if not is_alike or other.own_mean or other.dim() != x.dim():
                    return None
                inputs.append(other)
            elif isinstance(other, Tensor):
                is_shared |= other.requires_grad and torch.is_grad_enabled()
                sizes = zip(other.shape[::-1], x.shape[::-1], strict=False)
                if other.dim() > x.dim() or any(a not in (1, b) for a, b in sizes):
                    return None
            elif isinstance(other, PaddedSize):
                return None
        if (is_shared and name not in _SHARING) or "out" in kwargs or not layout.times:
            return None
        y = function(
            finite_in_padding(x) if is_shared and name == "mul" else x, *args[1:], **kwargs
        )
        if not isinstance(y, Tensor) or y is x:
            return None
        if is_shared:
            layout.drop_gradient(y)
        return with_scratch(mark_in_place(y, layout), name, inputs)


def _run(op: Operation) -> Any:
    layout = op.layout
    if op.sizes and not layout.loss:
        if op.name in _ARITHMETIC and op.sizes[0].is_padded:
            op.doubt("takes the padded size for a number", _USE_AN_OPERATOR)
        if op.name in _CUTS and any(_is_a_crop(size, layout) for size in op.sizes):
            layout.scope.crop = line_of(users_frame())
            if not layout.scope.is_audited and any(size.is_padded for size in op.sizes):
                op.doubt("cuts at a part of the padded size")  # The recipe cuts its mask there too.
                op = op.changed(lambda value: getattr(value, "number", value))
    if not layout.axes and not (layout.rows and op.name == "pad_packed_sequence"):
        return _as_it_is(op, layout)
    try:
        return _by_rule(op)
    except UnevenError as error:
        return _run_lengthened(op, *error.args)
    except LostError as error:
        return _lose(op, _as_stock(op), str(error))
    except _ERRORS as error:
        if isinstance(error, InexactError) or is_out_of_memory(error):
            raise
    if not op.is_padded:
        return _as_it_is(op, Layout(layout.scope))
    return run_by_row(op)


def _is_a_crop(size: PaddedSize, layout: Layout) -> bool:
    """A part of the size is no crop for a tensor that has been subsampled to it."""
    return size.is_a_part and not any(t.size == size.number for t in layout.times)


def _run_lengthened(op: Operation, one: Axis, other: Axis, mixes_rows: bool) -> Any:
    """Give each row the longer of two lengths, as in mixup. The shorter goes on with zeros."""
    if not mixes_rows:
        op.doubt("joins tensors whose rows have other lengths")
    longer, both = list(map(max, one.counts, other.counts)), (one.counts, other.counts)

    def lengthen(x: Any) -> Any:
        if (layout := layout_of(x)) is None:
            return x
        copies = 1 if layout.batch else len(longer)
        times = [t for t in layout.times if t.size == one.size and t.counts * copies in both]
        if not times:
            return x
        y = layout.fill(x, 0, times)
        for axis in times:  # A single row that is broadcast needs no length of its own.
            new = axis.recounted(axis.size, longer)._replace(step=axis.step)
            layout = layout.swapped(axis, new if layout.batch else None)
        if mixes_rows and layout.batch:
            layout = replace(layout, rows=tuple(range(-len(longer), 0)))
        return (
            mark_in_place(x.copy_(y), layout)
            if op.is_in_place and x is op.args[0]
            else mark(y, layout)
        )

    before = [x.row_layout for x in op.ragged]
    lengthened = op.changed(lengthen)
    if all(any(x.row_layout is layout for layout in before) for x in lengthened.ragged):
        return _lose(op, _as_stock(op), "joins tensors whose rows have other lengths")
    return _run(lengthened)


def _by_rule(op: Operation) -> Any:
    rule = rule_for(op.name)
    if op.kwargs.get("out") is not None:
        raise LostError("writes to several tensors that have no lengths")
    if rule is None:
        raise NotImplementedError
    if op.sizes and rule not in TAKE_SIZES and any(size.is_padded for size in op.sizes):
        raise NotImplementedError
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(k, k): v for k, v in op.kwargs.items()}
    kwargs.pop("out", None)
    return rule(op, *op.args, **kwargs)


def _as_it_is(op: Operation, layout: Layout) -> Any:
    y = op.run()
    is_converted = op.name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
    is_fresh = op.name.startswith("new_") or (is_converted and not layout_of(op.args[0]))
    return y if is_fresh else op.result(y, layout)


def _as_stock(op: Operation) -> Any:
    if not op.layout.scope.is_trial or op.is_in_place:
        return op.run()
    return op.run(lambda x: x.row_layout.with_junk(x) if layout_of(x) else x)


def run_by_row(op: Operation) -> Any:
    """Run an operator on each row alone. The axes are inferred from a run on the padded batch."""
    op.note_may_read_padding()
    target = op.args[0] if op.is_in_place else None
    before = None if target is None else target.clone()
    stock = _as_stock(op)
    like = stock if target is None else target
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(like)):
        if op.name in ("numpy", "tolist", "array"):
            op.layout.scope.hint("the frames leave torch", "Keep them in torch.")
        return stock
    try:
        if len({x.row_layout.rows for x in op.ragged if x.row_layout.axes}) > 1:
            raise NotByRowError("its arguments hold other rows")
        rows = {id(x): x.row_layout.split(before if x is target else x) for x in op.ragged}
        with checking_indices(op.ragged[0]):
            results = [_run_row(op, rows, row, before) for row in range(len(op.layout.rows))]
        y = joined_like(results, like, op.layout, op.ragged[0].shape)
    except _ERRORS as error:
        if is_out_of_memory(error):
            raise
        why = str(error) if isinstance(error, NotByRowError) else describe(error)[:120]
        return _lose(op, stock, f"cannot run row by row ({why})")
    if target is not None:
        op.result(target.copy_(y), y.row_layout)
        return stock
    return y


def _run_row(op: Operation, rows: dict[int, list[Tensor]], row: int, before: Any) -> Any:
    target = []

    def alone(value: Any) -> Any:
        if isinstance(value, PaddedSize):
            return op.for_rows(value)[row]
        is_target = before is not None and value is op.args[0]
        if layout_of(value) and value.row_layout.axes:
            value = rows[id(value)][row if value.row_layout.batch else 0]
        elif is_target:
            raise NotByRowError("it writes to a tensor that has no lengths")
        if is_target:
            target.append(value := value.clone())
        return value

    y = op.run(alone)
    return target[0] if target else y


def _lose(op: Operation, y: Any, reason: str) -> Any:
    op.note_may_read_padding()
    loss = op.layout.scope.lose(f"`{op.name}` {reason}")
    layout = Layout(op.layout.scope, loss=loss)
    if op.is_in_place and not isinstance(op.args[0], torch.nn.Parameter):
        mark_in_place(op.args[0], layout)
        return y
    return op.result(y, layout)


def _differentiate(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Start a backward pass with ragged tensors still in force, as a checkpoint's pass needs."""
    args, kwargs = list(args), dict(kwargs)
    holder, key = (args, 1) if function is torch.autograd.grad else (kwargs, "inputs")
    inputs: Any = holder[key]  # type: ignore[index]
    if any(isinstance(x, Ragged) for x in tree_leaves(inputs)):
        if kwargs.get("materialize_grads"):  # This needs the tensors themselves.
            with as_plain_tensors():
                return function(*args, **kwargs)
        with as_plain_tensors():
            edges = map(torch.autograd.graph.get_gradient_edge, tree_leaves(inputs))
            holder[key] = tuple(edges)  # type: ignore[index]
    with torch.enable_grad():  # Or the plain views would have no history.
        args, kwargs = plain((args, kwargs))
    return function(*args, **kwargs)


for _module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}."):
    importlib.import_module(_module.name)
Ragged.run_operator = staticmethod(never_compiled(run_operator))  # type: ignore[assignment]

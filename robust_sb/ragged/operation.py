"""One call of a torch operator on ragged tensors, and the table of rules that run such calls."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import zip_longest
from operator import not_
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from robust_sb.compat.torch_internals import is_a_view
from robust_sb.core.lengths import is_eager
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.sizes import PaddedSize, for_rows
from robust_sb.ragged.tensor import Ragged, Scratch, layout_of, mark, mark_in_place

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
TAKE_SIZES: set[Callable[..., Any]] = set()

_AUGMENTED = {
    f"__i{name}__": name
    for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}

# These make a new tensor, and their gradients stay finite if it or their input is set to 0.
_FINITE_AT_ZERO = frozenset(
    """add radd sub rsub mul rmul neg square cat stack clone relu relu6 leaky_relu prelu elu gelu
    silu sigmoid tanh hardtanh glu softmax masked_fill where dropout linear matmul bmm einsum conv1d
    conv2d conv_transpose1d conv_transpose2d batch_norm layer_norm group_norm""".split()  # noqa: SIM905
)
_VIEWS = frozenset("transpose permute movedim mT view reshape flatten squeeze unsqueeze".split())  # noqa: SIM905
_KEEP_NOTHING = frozenset("getitem narrow chunk split mean sum pad contiguous to".split())  # noqa: SIM905


class NoRuleError(NotImplementedError):
    """A rule does not cover these arguments, so the operator runs row by row."""


class LostError(Exception):
    """The operator has to run on the padded batch. The message completes "`name` ..."."""


class UnevenError(Exception):
    """Two tensors are joined frame by frame, and their rows have other lengths.

    The arguments are the two axes, and whether they belong to different rows of the batch.
    """


def rule(names: str, takes_sizes: bool = False) -> Callable[[Rule], Rule]:
    """Enter a function as the rule for these operators, in each spelling and also in place.

    It is called with the ``Operation`` and then the operator's own arguments, on which torch's
    functions work as on plain tensors. Unless it ``takes_sizes``, a call that has a ``PaddedSize``
    among its arguments goes row by row instead.
    """

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        if takes_sizes:
            TAKE_SIZES.add(function)
        return function

    return enter


@cache
def rule_for(name: str) -> Callable[..., Any] | None:
    """An operator's own rule, or the pointwise one if torch tags it as pointwise."""
    if name in RULES:
        return RULES[name]
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
    return RULES["add"] if is_pointwise else None


def require(condition: Any) -> None:
    """Fall back to running row by row unless ``condition`` holds."""
    if not condition:
        raise NoRuleError


class Operation:
    """The operator with its arguments. ``ragged`` lists those with a layout, time axes first."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, is_in_place = name_of(function)
        self.is_in_place = is_in_place or bool(kwargs.get("inplace"))
        self.tensors: list[Tensor] = []
        self.sizes: list[PaddedSize] = []
        self._collect(args)
        if kwargs:
            self._collect(kwargs.values())
        self.ragged: list[Any] = [x for x in self.tensors if layout_of(x)]
        if len(self.ragged) > 1:
            self.ragged.sort(key=lambda x: _rank(x.row_layout))

    @property
    def layout(self) -> Layout:
        return self.ragged[0].row_layout

    @property
    def is_padded(self) -> bool:
        """Whether any row would give the operator other arguments alone."""
        return any(x.row_layout.is_padded for x in self.ragged) or any(
            size.is_padded for size in self.sizes
        )

    def layout_of(self, x: Any) -> Layout:
        """The layout of an argument, which has no axes if the argument is plain."""
        return layout_of(x) or Layout(self.layout.scope)

    def for_rows(self, value: object) -> Sequence[Any]:
        return for_rows(value, self.layout.rows)

    def named(self, names: str, **defaults: Any) -> Any:
        """The arguments as attributes. ``names`` gives the order of the positional ones."""
        given = dict(zip(names.split(), self.args, strict=False))
        return SimpleNamespace(**defaults | given | self.kwargs)

    def run(self, change: Callable[[Any], Any] | None = None) -> Any:
        """The operator's own result, with ``change`` applied to each tensor and size."""
        args, kwargs = (self.args, self.kwargs) if change is None else self._arguments(change)
        return self.function(*args, **kwargs)

    def changed(self, change: Callable[[Any], Any]) -> "Operation":
        """The same operator, with ``change`` applied to each tensor and size."""
        return Operation(self.function, *self._arguments(change))

    def _arguments(self, change: Callable[[Any], Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        # An argument that is given twice stays one object.
        given = {id(value): value for value in (*self.tensors, *self.sizes)}
        new = {key: change(value) for key, value in given.items()}
        return _replaced(self.args, new), {k: _replaced(v, new) for k, v in self.kwargs.items()}

    def run_filled(self, value: object = 0) -> Any:
        """``run`` with ``value`` in the padding of each ragged argument."""
        return self.run(lambda x: x.row_layout.fill(x, value) if layout_of(x) else x)

    def run_sharing(self, layout: Layout, must_fill: bool = False, value: object = 0) -> Any:
        """``run`` for an operator whose gradient sums over frames, such as that of a weight.

        Zero times NaN is NaN, so the padding needs both finite values and no gradient.
        """
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)):
            return self.result(self.run_filled(value) if must_fill else self.run(), layout)
        y = self.run_filled(value) if must_fill or value else self.run(finite_in_padding)
        return self.result(y, layout, is_shared=True)

    def result(self, y: Any, layout: Layout, is_shared: bool = False) -> Any:
        """Give ``layout`` to each tensor in ``y``. With ``is_shared``, see ``run_sharing``."""
        if isinstance(y, tuple | list):
            return type(y)([self.result(part, layout, is_shared) for part in y])
        if not isinstance(y, Tensor) or y.layout != torch.strided:
            return y
        if is_shared:
            layout.drop_gradient(y)
        if self.is_in_place and y is self.args[0]:
            is_marked = isinstance(y, Ragged) or (layout.times and not isinstance(y, Parameter))
            return mark_in_place(y, layout) if is_marked else y
        if y.dim() == 0:
            return y
        for x in self.tensors:
            if y is x:
                return y if layout_of(y) is layout else mark(y, layout)
        return with_scratch(mark_in_place(y, layout), self.name, self.ragged)

    def merged(self, layouts: Iterable[Layout]) -> Layout:
        """The layout of what is made of tensors with these, whose dimensions are aligned."""
        known = [layout for layout in layouts if layout.axes]
        known = [layout for layout in known if layout.times] or known
        if not known:
            return Layout(self.layout.scope)
        first = max(known, key=lambda layout: len(layout.rows))
        if all(layout is first for layout in known):
            return first
        times: dict[tuple[int, ...], Axis] = {}
        for layout in known:
            if layout.batch is None:
                layout = layout.taking([0] * len(first.rows), None)
            elif layout.batch != first.batch:
                if first.times:
                    raise LostError("pairs each row with the others")
                return Layout(first.scope)
            for axis in layout.times:
                other = times.setdefault(axis[:3], axis)
                if other.frames is not axis.frames and other.counts != axis.counts:
                    raise UnevenError(other, axis, len({each.rows for each in known}) > 1)
        scope = next((each.scope for each in known if each.scope.is_audited), first.scope)
        return Layout(scope, first.rows, first.batch, tuple(times.values()))

    def doubt(self, reason: str, advice: str = "") -> None:
        """Go on, but the result may not be each row's own. ``reason`` completes "`name` ..."."""
        self.layout.scope.doubt(f"`{self.name}` {reason}", advice)

    def may_move_frames(self) -> None:
        """Raise ``LostError``, unless an audit will check the rule that is about to move frames.

        Code that handles padding itself moves its mask in the same way as its frames, so outside
        an audited call they have to stay where stock puts them.
        """
        self.note_may_read_padding()
        if self.is_padded and not self.layout.scope.is_audited:
            raise LostError("moves frames along time")

    def note_may_read_padding(self) -> None:
        """Note that on plain tensors this may read the padding, and only in some batches."""
        self.layout.scope.may_read_padding = True

    def _collect(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, PaddedSize):
                self.sizes.append(value)
            elif isinstance(value, tuple | list):
                self._collect(value)
            elif isinstance(value, slice):
                self._collect((value.start, value.stop, value.step))


def _replaced(value: object, new: dict[int, Any]) -> Any:
    """``value`` with ``new`` objects by ID. A recursive closure would keep tensors alive."""
    if isinstance(value, slice):
        return slice(*_replaced((value.start, value.stop, value.step), new))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)([_replaced(v, new) for v in value])
    return new.get(id(value), value)


def finite_in_padding(x: Any) -> Any:
    """``x`` itself if a CPU finds it so, since a filled copy is kept for the backward pass."""
    if (layout := layout_of(x)) is None:
        return x
    tails = layout.tails(x)
    return x if tails and tails.are_moderate(x) else layout.fill(x)


def with_scratch(y: Any, name: str, inputs: Sequence[Any]) -> Tensor:
    """Note whether the padding of ``y``, which operator ``name`` has made, may be written."""
    if name in _VIEWS:
        ours, theirs = ([id(t.frames) for t in x.row_layout.times] for x in (y, inputs[0]))
        y.scratch = inputs[0].scratch if ours == theirs and is_a_view(y) else None
    elif name in _FINITE_AT_ZERO:
        if y.row_layout.scope.is_audited and y.is_floating_point() and is_eager():
            y.scratch = Scratch(y)
    elif name not in _KEEP_NOTHING:
        for x in inputs:
            if x.scratch:
                x.scratch.is_writable = False
    return y


def broadcast_shape(tensors: Iterable[Tensor]) -> list[int]:
    """The broadcast shape, unchecked. torch's own function is slower than most operators."""
    sizes = zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
    return [max(each) if min(each) else 0 for each in sizes][::-1]


def dims_of(dim: Any, x: Tensor) -> list[int]:
    """The dimensions of ``x`` that a ``dim`` argument names. None and ``()`` name all."""
    named = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    return [each % x.dim() for each in named]


def without(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout once ``dims`` have been removed."""
    return layout.moved(lambda dim: None if dim in dims else dim - sum(d < dim for d in dims))


def only_time(layout: Layout, x: Tensor, dim: int) -> Axis:
    """The ragged axis that has dimension ``dim`` to itself. Leaves the rule if there is none."""
    found = layout.on([dim])
    require(len(found) == 1 and found[0].frames and found[0].fills_its_dim(x))
    return found[0]


def _rank(layout: Layout) -> tuple[bool, ...]:
    has = layout.times, layout.loss, layout.batch, layout.rows, layout.scope.is_audited
    return tuple(map(not_, has))


def name_of(function: Any) -> tuple[str, bool]:
    """The name under which an operator's rule is entered, and whether it works in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # An attribute, written in C or as a property.
        owner = function.__self__
        name = getattr(owner, "fget", owner).__name__
    return _plain_name(name)


@cache
def _plain_name(name: str) -> tuple[str, bool]:
    """One name for ``add``, ``add_``, ``__add__`` and ``__iadd__``, and whether it is in place."""
    name = name.partition(".")[0]
    if name in _AUGMENTED:
        return _AUGMENTED[name], True
    return name.strip("_"), name == "__setitem__" or (name[-1:] == "_" and name[-2:] != "__")

"""Matrix products and attention. A sum over time leaves the padding out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robust_sb.ragged.operation import LostError, Operation, require, rule
from robust_sb.ragged.tensor import layout_of

# A name for each dimension. Those that broadcast are numbered from the right.
Labels = Sequence[str | int]


def _contracted(op: Operation, operands: Sequence[tuple[Tensor, Labels]], out: Labels) -> Any:
    sizes: dict[str | int, int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    layouts, is_summed = [], False
    for x, labels in operands:
        layout = op.layout_of(x)
        layout = layout.with_times(t for t in layout.times if x.size(t.dim) == sizes[labels[t.dim]])
        is_summed |= any(labels[axis.dim] not in out for axis in layout.axes)
        places = {dim: out.index(label) for dim, label in enumerate(labels) if label in out}
        layouts.append(layout.moved(places.get))
    return op.run_sharing(op.merged(layouts), must_fill=is_summed)


def _numbered(count: int) -> list[str | int]:
    return list(range(count - 1, -1, -1))


@rule("matmul rmatmul mm bmm mv dot baddbmm addmm")
def _multiply(op: Operation, *args: Tensor, **_: Any) -> Any:
    *added, a, b = args[::-1] if op.name == "rmatmul" else args
    left = [*_numbered(a.dim() - 2), "i", "k"][-a.dim() :]
    right = [*_numbered(b.dim() - 2), "k", "j"] if b.dim() > 1 else ["k"]
    out = [*_numbered(max(a.dim(), b.dim()) - 2), *["i"] * (a.dim() > 1), *["j"] * (b.dim() > 1)]
    operands = [(a, left), (b, right), *((x, out[len(out) - x.dim() :]) for x in added)]
    return _contracted(op, operands, out)


@rule("linear")
def _linear(op: Operation, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if len(op.ragged) == 1 and op.ragged[0] is input and not op.layout.on([input.dim() - 1]):
        return op.run_sharing(op.layout)
    require(not layout_of(bias) and weight.dim() == 2)
    lead = _numbered(input.dim() - 1)
    return _contracted(op, [(input, [*lead, "k"]), (weight, "jk")], [*lead, "j"])


@rule("einsum")
def _einsum(op: Operation, equation: str, *_: Any) -> Any:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spans = [x.dim() - len(t.replace("...", "")) for x, t in zip(op.tensors, terms, strict=True)]

    def labels(term: str, span: int) -> list[str | int]:
        before, dots, after = term.partition("...")
        return [*before, *(_numbered(span) if dots else ()), *after]

    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    operands = [(x, labels(t, n)) for x, t, n in zip(op.tensors, terms, spans, strict=True)]
    require(all(len(set(names)) == len(names) for _, names in operands))
    return _contracted(op, operands, labels(result, max(spans)))


def _hiding(mask: Tensor | None, padding: Tensor, true_hides: bool) -> Tensor:
    """An attention ``mask`` that also hides the keys in the ``padding``."""
    if mask is not None and mask.is_floating_point():
        return torch.where(padding, -math.inf, mask)
    if true_hides:
        return padding if mask is None else mask | padding
    return ~padding if mask is None else mask & ~padding


@rule("scaled_dot_product_attention")
def _attend(op: Operation, query: Tensor, key: Tensor, value: Tensor, *_: Any, **how: Any) -> Any:
    how |= dict(zip(("attn_mask", "dropout_p", "is_causal"), op.args[3:], strict=False))
    attn_mask = how.pop("attn_mask", None)
    steps, last = query.dim() - 2, query.dim() - 1
    queries, keys, values = map(op.layout_of, (query, key, value))
    require(query.dim() == key.dim() and not any(x.on([last]) for x in (queries, keys, values)))
    keys = op.merged([keys, values])
    if any(axis.frames is None for axis in keys.on([steps])):
        raise LostError("attends across the rows")
    layout = op.merged([queries, keys.with_times(t for t in keys.times if t.dim != steps)])
    if not op.is_padded:
        return op.result(op.run(), layout)
    if layout_of(attn_mask) and attn_mask is not None:  # Junk there must not hide all keys.
        attn_mask = op.layout_of(attn_mask).fill(attn_mask, attn_mask.dtype == torch.bool)
    if keys.on([steps]):
        if how.pop("is_causal", False):
            shape = query.size(steps), key.size(steps)
            attn_mask = query.new_ones(shape, dtype=torch.bool).tril()
        if attn_mask is None:  # It reads the padding, even if a saturated output hides that.
            op.note_may_read_padding()
        padding = keys.padding(key, keys.on([steps]), least=1).mT
        attn_mask = _hiding(attn_mask, padding, true_hides=False)
    filled = queries.fill(query), keys.fill(key), keys.fill(value)
    y = F.scaled_dot_product_attention(*filled, attn_mask, **how)
    return op.result(y, layout, is_shared=True)


@rule("multi_head_attention_forward")
def _attend_with_heads(
    op: Operation, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The inputs are ``[time, batch, features]``; the weights ``[batch, ..., queries, keys]``."""
    queries, keys = op.layout_of(query), op.merged(map(op.layout_of, (key, value)))
    require(query.dim() == 3 and not queries.on([2]) and not keys.on([2]))
    if any(own.batch and own.batch.dim == 0 for own in (queries, keys)):
        raise LostError("attends across the rows")
    layout = op.merged([queries, keys.with_times(t for t in keys.times if t.dim != 0)])
    filled = {id(x): op.layout_of(x).fill(x) for x in (query, key, value)}
    if any(axis.is_padded for axis in keys.on([0])):
        padding = keys.padding(key, keys.on([0]), least=1)[..., 0].T.expand(key.size(1), -1)
        given = kwargs.get("key_padding_mask")
        if given is None and kwargs.get("attn_mask") is None:
            op.note_may_read_padding()
        if given is None and kwargs.get("attn_mask") is not None:  # torch wants them of one type.
            given = kwargs["attn_mask"].new_zeros(())
        kwargs["key_padding_mask"] = _hiding(given, padding, true_hides=True)
    y, weights = op.function(*(filled[id(x)] for x in (query, key, value)), *args, **kwargs)
    if weights is not None:
        last = weights.dim() - 1
        own = layout.moved({0: last - 1, 1: 0}.get)
        # torch can append keys of its own, which then lie behind the padding.
        times = [t._replace(dim=last) for t in keys.on([0]) if weights.size(last) == key.size(0)]
        weights = op.result(weights, own.with_times([*own.times, *times]), is_shared=True)
    return op.result(y, layout, is_shared=True), weights


@rule("cdist")
def _distances(op: Operation, x1: Tensor, x2: Tensor, *_: Any, **__: Any) -> Any:
    require(not any(op.layout_of(x).on([x.dim() - 1]) for x in (x1, x2)))
    lead = [_numbered(x.dim() - 2) for x in (x1, x2)]
    operands = [(x1, [*lead[0], "i", "k"]), (x2, [*lead[1], "j", "k"])]
    return _contracted(op, operands, [*max(lead, key=len), "i", "j"])

"""Compare a row of a batch's output with what that row gives alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from robust_sb.compat.torch_internals import tree_leaves
from robust_sb.ragged.tensor import layout_of, plain

_SMALL = 1e-2  # Smaller outputs are judged as if they were this large, since they may be all noise.
_TIES = 0.02  # The share of integers, such as an argmax's, that rounding may change.


class Pair(NamedTuple):
    """One tensor of the batch's output, a row's part of it, and the same tensor alone.

    ``own`` is None if the part cannot have the shape that the row has alone.
    """

    batched: Tensor
    own: Tensor | None
    alone: Tensor

    @property
    def difference(self) -> float:
        """The largest difference. NaN in the batch is infinite, unless the row has it alone too."""
        if self.own is None:
            return math.inf
        own, alone = self.own.detach(), self.alone.detach().to(self.own.device)
        if not own.numel():
            return 0.0
        if not (own.is_floating_point() or own.is_complex()):
            return 0.0 if (own != alone).float().mean() <= _TIES else math.inf
        gaps = (own - alone).abs().nan_to_num(math.inf, math.inf)
        return float(gaps.masked_fill((own == alone) | alone.isnan(), 0).max())

    @property
    def gap(self) -> float:
        """The ``difference``, relative to the largest value."""
        if not (difference := self.difference) or math.isinf(difference):
            return difference
        return difference / max(float(self.alone.detach().abs().nan_to_num(0, 0).max()), _SMALL)

    @property
    def is_close(self) -> bool:
        """Whether rounding explains the gap, in the coarsest type that may have been used."""
        x = self.alone
        kinds = [x.dtype] if x.is_floating_point() or x.is_complex() else [torch.float32]
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            kinds.append(torch.get_autocast_dtype(x.device.type))
        if x.is_cuda and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32):
            kinds.append(torch.float16)  # TF32 has as many digits.
        return self.gap <= max(1e-6, *(torch.finfo(kind).eps ** 0.5 / 2 for kind in kinds))

    @property
    def is_relative_lengths(self) -> bool:
        """Whether it is 1 alone and at most 1 in the batch, as relative lengths are."""
        if self.alone.shape != (1,) or not self.alone.is_floating_point():
            return False
        return self.alone.item() == 1 and bool(((self.batched >= 0) & (self.batched <= 1)).all())


def pairs(batched: Any, alone: Any, row: int, rows: int) -> Iterator[Pair]:
    """The tensors of two outputs that can be compared. One with no axis for the rows cannot."""
    if isinstance(batched, Tensor) and isinstance(alone, Tensor):
        alone = plain(alone)
        if (part := _row_of(batched, alone, row, rows)) is not None:
            yield Pair(batched, _cropped(part, alone, batched), alone)
    elif isinstance(batched, Mapping) and isinstance(alone, Mapping):
        for key in filter(batched.__contains__, alone):
            yield from pairs(batched[key], alone[key], row, rows)
    elif isinstance(batched, tuple | list) and isinstance(alone, tuple | list):
        if len(batched) == len(alone):
            for both in zip(batched, alone, strict=True):
                yield from pairs(*both, row, rows)
        elif (len(batched), len(alone)) == (rows, 1) and isinstance(alone[0], Tensor):
            yield Pair(
                batched[row], _cropped(plain(batched[row]), plain(alone[0])), plain(alone[0])
            )
    elif is_dataclass(alone) and type(alone) is type(batched):
        for name in (field.name for field in fields(alone)):
            yield from pairs(getattr(batched, name), getattr(alone, name), row, rows)


def _row_of(batched: Tensor, alone: Tensor, row: int, rows: int) -> Tensor | None:
    layout, x = layout_of(batched), plain(batched)
    if layout and layout.axes and len(layout.rows) == rows:
        return layout.split(x)[row]
    if x.dim() != alone.dim():  # The row has lost its batch axis to a `squeeze`.
        return x[row] if x.dim() == alone.dim() + 1 and len(x) == rows else None
    sizes = enumerate(zip(x.shape, alone.shape, strict=True))
    return next((x.narrow(dim, row, 1) for dim, both in sizes if both == (rows, 1)), None)


def _cropped(part: Tensor, alone: Tensor, batched: Tensor | None = None) -> Tensor | None:
    """The start of a row's part, if that has padding which its tensor's layout does not show."""
    if part.dim() != alone.dim():
        return part.reshape(alone.shape) if part.squeeze().shape == alone.squeeze().shape else None
    layout = layout_of(batched)
    known = {axis.dim for axis in layout.times} if layout else set()
    for dim, size in enumerate(alone.shape):
        if size > part.size(dim) or (dim in known and size < part.size(dim)):
            return None
        part = part.narrow(dim, 0, size)
    return part


class Parting(NamedTuple):
    """The innermost module in whose own code a row first differs, and the child that comes next."""

    module: Module | None
    before: Module | None = None


def first_parting(
    watching: Callable[[], Any], run_batch: Callable[[], Any], run_row: Callable[[], Any], at: Any
) -> Parting:
    """Run both, each within ``watching()``, which yields the modules to look at.

    ``at`` is the row, the number of rows, and what tells that a ``Pair`` differs.
    """
    row, rows, differs = at
    seen: dict[tuple[int, bool, int], Tensor] = {}
    found: list[Parting] = []

    def trace(run: Callable[[], Any], is_batch: bool) -> None:
        calls: Counter[tuple[int, bool]] = Counter()
        running: list[Module] = []

        def note(module: Module, value: Any, is_input: bool) -> None:
            running.append(module) if is_input else running.pop()
            calls[id(module), is_input] += 1
            key = id(module), is_input, calls[id(module), is_input]
            x = next((leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)), None)
            if x is None or found or torch.compiler.is_compiling():
                return
            if not is_batch:
                seen[key] = plain(x).detach().clone()
            elif any(map(differs, pairs(x, seen.get(key), row, rows))):
                outer = running[-2] if len(running) > 1 else None
                found.append(Parting(outer, module) if is_input else Parting(module))

        with watching() as modules, ExitStack() as hooks:
            for module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(note, is_input=True))
                    )
                    hooks.enter_context(
                        module.register_forward_hook(lambda m, _, y: note(m, y, False))
                    )
            run()

    trace(run_row, is_batch=False)
    trace(run_batch, is_batch=True)
    return found[0] if found else Parting(None)

"""What carried lengths become under the operators of a recipe's own code.

They follow what treats each frame by itself, and what only moves axes. Any other operator may have
read the padding, so its result is ``Lost``, and the next length-aware module says so.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.swap.carrier import Cargo, Carrier, Operation, mark, plain, rebuilt

# The frames that one batch has had so far, by the number of rows and the size of the time axis.
Ledger = dict[tuple[int, int], Frames]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names("""to cpu cuda clone detach data contiguous pin_memory float double half bfloat16
    type type_as requires_grad_ long int bool""")
_POINTWISE = _COPIES | _names("""radd rsub rmul truediv rtruediv rdiv rpow iadd isub imul itruediv
    idiv ipow invert and or where masked_fill complex polar real imag relu leaky_relu gelu silu elu
    softplus prelu dropout clip nan_to_num""")
_VIEWS = _names("""transpose permute movedim moveaxis swapaxes swapdims T mT t unsqueeze squeeze
    expand expand_as view view_as reshape flatten unflatten chunk split unbind select getitem
    narrow""")
_LAST_AXIS = _names("linear matmul view_as_complex")
# The place of the argument that names the axes along which they work.
_REDUCTIONS = _names("""softmax log_softmax sum mean max min amax amin argmax argmin std var
    logsumexp cumsum glu cat concat concatenate stack""")
_ALONG = dict.fromkeys(_REDUCTIONS, 1) | dict.fromkeys(_names("norm normalize topk"), 2)


def carry(x: Tensor, lengths: Any, dim: int = 1) -> Tensor:
    """Put relative ``lengths`` on a padded batch, whose time axis is ``dim``.

    A length-aware module then needs no lengths argument, and puts the new ones on its output.

    Example
    -------
    >>> from robust_sb import Conv1d
    >>> conv = Conv1d(4, 3, in_channels=2, stride=2, length_aware=True)
    >>> y = conv(carry(torch.ones(2, 10, 2), [1.0, 0.3]) * 2)
    >>> lengths_of(y) * y.size(1)
    tensor([5., 2.])
    """
    x = plain(x)
    return marked(x, Frames.of(x, lengths, dim=dim), {})


def carry_both(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """``carry``, and the lengths in a form that stays exact for all that is made of ``x``."""
    ledger: Ledger = {}
    x, lengths = plain(x), plain(lengths)
    return marked(x, Frames.of(x, lengths), ledger), mark(lengths, Shares(ledger, len(lengths)))


def lengths_of(x: Tensor) -> Tensor:
    """The relative lengths that ``x`` carries, which round to exact frame counts."""
    cargo = x.cargo if isinstance(x, Carrier) else None
    if isinstance(cargo, Ride):
        return cargo.frames.relative(plain(x))
    if isinstance(cargo, Whole):
        return torch.ones(len(x), device=x.device)
    cause = f"They were lost at {cargo.where}." if isinstance(cargo, Lost) else "It never had any."
    raise ValueError(f"This tensor carries no lengths. {cause} Put them on with robust_sb.carry.")


def marked(x: Tensor, frames: Frames, ledger: Ledger) -> Tensor:
    """``x`` as a carrier of ``frames``, which the batch's relative lengths now know too."""
    if x.dim() <= frames.dim:
        return x
    size = x.size(frames.dim)
    ledger[len(frames), size] = frames
    return mark(x, Whole(ledger) if frames.are_all(size) else Ride(frames, ledger))


def _mark_each(result: Any, cargo_of: Any) -> Any:
    if isinstance(result, Tensor):
        return cargo_of(result)
    if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
        return rebuilt(result, [_mark_each(item, cargo_of) for item in result])
    return result


def _is_fresh(operation: Operation) -> bool:
    """Whether the result takes no more than its shape, type or device from a carrier."""
    name = operation.name
    if name in _COPIES or name.endswith("_as"):
        return not isinstance(operation.given[0], Carrier)
    return name in ("grad", "_base") or name.endswith("_like") or name.startswith("new_")


class Whole(Cargo):
    """The tensor has no padding, and so neither has anything that is made of it."""

    rank = 1

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def apply(self, operation: Operation) -> Any:
        result = operation.run()
        if _is_fresh(operation):
            return result
        return _mark_each(result, lambda y: mark(y, self if y.dim() else None))


class Lost(Cargo):
    """The lengths did not get through ``where``."""

    rank = 3

    def __init__(self, where: str) -> None:
        self.where = where

    def apply(self, operation: Operation) -> Any:
        result = operation.run()
        # Weights mean a model that was not converted, through which the mark would only cost time.
        if _is_fresh(operation) or any(isinstance(a, torch.nn.Parameter) for a in operation.args):
            return result
        return _mark_each(result, lambda y: mark(y, self))


class Ride(Cargo):
    """The tensor is a padded batch with these ``frames``."""

    rank = 2

    def __init__(self, frames: Frames, ledger: Ledger) -> None:
        self.frames = frames
        self.ledger = ledger

    def apply(self, operation: Operation) -> Any:
        result = operation.run()
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor) or _is_fresh(operation):
            return result
        x = next(c.tensor for c in operation.carriers if c.cargo is self)
        frames = self._frames_after(operation, x, first)
        if frames is None:
            lost = Lost(f"`{operation.name}`")
            return _mark_each(result, lambda y: mark(y, lost))
        return _mark_each(result, lambda y: marked(y, frames, self.ledger))

    def _frames_after(self, operation: Operation, x: Tensor, y: Tensor) -> Frames | None:
        name, frames = operation.name.strip("_"), self.frames
        axes = frames.dim, frames.batch_dim
        if name in _VIEWS:
            return self._after_view(operation, x)
        if name in _ALONG:
            moved = self._axes_after_reduction(operation, x, y)
            if moved is None:
                return self._after_joining_rows(operation, y)
        elif name in _POINTWISE or operation.name in _COPIES or _is_pointwise(name):
            moved = [axis + y.dim() - x.dim() for axis in axes]
        elif name in _LAST_AXIS and operation.args[0] is x and max(axes) < x.dim() - 1:
            moved = list(axes)
        else:
            return None
        sizes = [y.size(axis) if axis < y.dim() else None for axis in moved]
        return frames.along(*moved) if sizes == [x.size(axis) for axis in axes] else None

    def _after_view(self, operation: Operation, x: Tensor) -> Frames | None:
        """Repeat the operator on a tensor without values, whose strides show where axes went."""
        frames, rest = self.frames, operation.args[1:]
        index = rest[0] if rest and isinstance(rest[0], tuple) else rest
        is_slice = operation.name in ("__getitem__", "narrow")
        if operation.args[0] is not x or (
            is_slice and any(isinstance(item, Tensor | list) for item in index)
        ):
            return None
        before = torch.empty(x.shape, dtype=x.dtype, device="meta")
        after = operation.function(before, *rest, **operation.kwargs)
        if isinstance(after, tuple | list):
            if len({part.shape[: max(frames.dim, frames.batch_dim) + 1] for part in after}) > 1:
                return None
            after = after[0]

        def find(axis: int, may_shrink: bool) -> int | None:
            size, stride = before.size(axis), before.stride(axis)
            alike = [a for a in range(after.dim()) if after.stride(a) == stride]
            found = max(alike, key=after.size, default=None)
            if found is None or after.storage_offset() // max(stride, 1) % max(size, 1):
                return None
            return found if after.size(found) == size or may_shrink else None

        dim, batch_dim = find(frames.dim, is_slice), find(frames.batch_dim, False)
        if dim is None or batch_dim is None:
            return None
        if after.size(dim) < x.size(frames.dim):
            frames = frames.map(lambda counts: counts.clamp(max=after.size(dim)))
        return frames.along(dim, batch_dim)

    def _axes_after_reduction(self, operation: Operation, x: Tensor, y: Tensor) -> list[int] | None:
        axes, named = [self.frames.dim, self.frames.batch_dim], _axes_of(operation)
        if named is None:
            return None
        if isinstance(named, Tensor):  # The maximum of two tensors.
            return [axis + y.dim() - x.dim() for axis in axes]
        if operation.name == "stack":
            return [axis + (named[0] % y.dim() <= axis) for axis in axes]
        along = [axis % x.dim() for axis in named]
        if set(along) & set(axes):
            return None
        return [axis - (y.dim() < x.dim()) * sum(a < axis for a in along) for axis in axes]

    def _after_joining_rows(self, operation: Operation, y: Tensor) -> Frames | None:
        """Recipes append an augmented copy of the batch to the batch."""
        frames, parts = self.frames, operation.given[0] if operation.given else None
        if not isinstance(parts, tuple | list) or _axes_of(operation) != [frames.batch_dim]:
            return None
        rides = [getattr(part, "cargo", None) for part in parts]
        if not all(isinstance(ride, Ride) and ride.frames.dim == frames.dim for ride in rides):
            return None
        counts = torch.cat([part.cargo.frames.counts for part in parts])
        return Frames(counts, frames.dim, frames.batch_dim)


class Shares(Cargo):
    """The tensor is a batch's relative lengths, or those of one ``row`` of its ``rows``.

    Recipes use the waveform's lengths for every later stage, where they are often one frame off.
    SpeechBrain always multiplies them by the stage's size, and that product is the exact counts.
    """

    rank = 0

    def __init__(self, ledger: Ledger, rows: int, row: int | None = None) -> None:
        self.ledger = ledger
        self.rows = rows
        self.row = row

    def apply(self, operation: Operation) -> Any:
        name, result = operation.name, operation.run()
        if name.strip("_") in ("mul", "rmul") and isinstance(result, Tensor):
            sizes = [size for size in operation.args if isinstance(size, int | float)]
            frames = self.ledger.get((self.rows, sizes[0])) if sizes else None  # type: ignore[arg-type]
            if frames is not None:
                counts = frames.on(result.device).to(result.dtype, copy=True)
                return counts if self.row is None else counts[self.row]
        elif name in _COPIES and not _is_fresh(operation) and isinstance(result, Tensor):
            return mark(result, self if result.is_floating_point() else None)
        elif self.row is None and name == "unbind":
            return tuple(mark(x, Shares(self.ledger, self.rows, i)) for i, x in enumerate(result))
        elif self.row is None and name == "__getitem__" and isinstance(operation.args[1], int):
            return mark(result, Shares(self.ledger, self.rows, operation.args[1]))
        elif name in ("cat", "concat", "repeat") and result.dim() == 1:
            return mark(result, Shares(self.ledger, len(result)))
        return result


def _axes_of(operation: Operation) -> Any:
    name, args = operation.name, operation.args
    place = _ALONG[name.strip("_")]
    default = {"normalize": 1, "topk": -1, "glu": -1}.get(name)
    if name in ("cat", "concat", "concatenate", "stack"):
        default = 0
    axes = args[place] if len(args) > place else default
    axes = operation.kwargs.get("dim", operation.kwargs.get("axis", axes))
    if isinstance(axes, bool):  # std(unbiased)
        return None
    return [axes] if isinstance(axes, int) else axes


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet is not None else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)

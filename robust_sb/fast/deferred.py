"""A tensor with an entry for each pair of frames, which takes no memory until it is read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import as_plain_tensors, tree_map

_SIZES_AND_TYPES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.__len__, Tensor.is_floating_point),
}


class Deferred(Tensor):
    """Attention weights or a mask. The first operator that reads it has ``compute`` called.

    ``compute(rows)`` gives those entries of the last axis but one, which is that of the queries.
    """

    compute: Callable[[slice], Tensor]
    whole: Tensor | None

    @staticmethod
    def of(shape: Sequence[int], like: Tensor, compute: Callable[[slice], Tensor]) -> Tensor:
        """One that will have ``shape``, and the type and device of ``like``."""
        with as_plain_tensors():
            made: Any = like.new_zeros(()).expand(*shape)
        kind = type(made)
        made.__class__ = Deferred if kind is Tensor else type("Deferred", (Deferred, kind), {})
        device = like.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            compute = torch.autocast(device, torch.get_autocast_dtype(device))(compute)
        made.compute, made.whole = torch.no_grad()(compute), None
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SIZES_AND_TYPES:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map(computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return computed(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return computed(self).clone()


def computed(value: Any) -> Any:
    """``value``, with its entries in memory if it is deferred."""
    if not isinstance(value, Deferred):
        return value
    if value.whole is None:
        value.whole = value.compute(slice(None))
    return value.whole


def rows_of(mask: Tensor, rows: slice) -> Tensor:
    """Some queries' part of a mask, without computing the rest."""
    if isinstance(mask, Deferred) and mask.whole is None:
        return mask.compute(rows)
    return mask[..., rows, :]


def corner_of(mask: Tensor, size: int) -> Tensor:
    """The part of a square mask for the first ``size`` frames."""
    if not isinstance(mask, Deferred):
        return mask[:size, :size]

    def compute(rows: slice) -> Tensor:
        return rows_of(mask, slice(*rows.indices(size)))[:, :size]

    return Deferred.of((size, size), mask, compute)

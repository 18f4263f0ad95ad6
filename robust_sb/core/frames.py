"""The one form that lengths take inside a model."""

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from robust_sb.core import padding
from robust_sb.core.lengths import (
    along,
    as_tensor,
    check_rows,
    frame_mask,
    full_frames,
    is_capturing,
    is_plain_cpu,
    on_device,
    on_host,
    to_lengths,
    to_num_frames,
    upload,
)
from robust_sb.core.padding import Geometry
from robust_sb.core.tails import Tails, repays_slicing

T = TypeVar("T")


class Frames:
    """How many frames each row of a batch has, and on which axis they lie. It never changes.

    Lengths are read to the host once, where they enter. Masks and indices are then worked out
    there, copied to the device once and shared by every layer. Counts that arrive on a device stay
    on it, and so does everything in a captured graph, where nothing is cached.

    Example
    -------
    >>> x = torch.ones(2, 4)
    >>> frames = Frames.of(x, [1.0, 0.5])
    >>> frames.tolist(), frames.fill(x)[1]
    ([4, 2], tensor([1., 1., 0., 0.]))
    """

    is_clean = False  # See ``clean``.

    def __init__(
        self, counts: Tensor, dim: int = 1, batch_dim: int = 0, cache: dict[Any, Any] | None = None
    ) -> None:
        self.counts = counts
        self.dim = dim
        self.batch_dim = batch_dim
        self._cache = {} if cache is None else cache

    @staticmethod
    def of(x: Tensor, lengths: Any = None, num_frames: Any = None, dim: int = 1) -> "Frames":
        """The frames of ``x``: ``num_frames``, else relative ``lengths``, else all of them."""
        if isinstance(num_frames, Frames):
            return num_frames.along(dim)
        if num_frames is not None:
            num_frames = as_tensor(num_frames)
            check_rows("num_frames", num_frames, x.size(0))
            return Frames(num_frames, dim)
        if lengths is None:
            if is_capturing():
                return Frames(full_frames(x, dim), dim)
            return Frames(torch.full((x.size(0),), x.size(dim), device="cpu"), dim)
        return Frames(to_num_frames(on_host(lengths), x.size(dim), x.size(0)), dim)

    @staticmethod
    def from_mask(valid: Tensor) -> "Frames":
        """The frames up to each row's last True in ``[batch, time]``. A gap is no row's end."""
        positions = torch.arange(1, valid.size(1) + 1, device=valid.device)
        return Frames((valid * positions).amax(1))

    def __len__(self) -> int:
        return len(self.counts)

    def __repr__(self) -> str:
        return f"Frames({self.counts}, dim={self.dim})"

    def along(self, dim: int, batch_dim: int = 0) -> "Frames":
        """The same counts for a tensor whose axes have moved."""
        if (dim, batch_dim) == (self.dim, self.batch_dim):
            return self
        moved = Frames(self.counts, dim, batch_dim, self._cache)
        moved.is_clean = self.is_clean
        return moved

    def clean(self, x: Tensor) -> tuple[Tensor, "Frames"]:
        """``x`` with finite padding, and frames that tell the layers within that it needs no more.

        They are for a model's inside, where nothing turns finite values into others.
        """
        return (x, self) if self.is_clean else (self.fill(x), self.as_clean())

    def as_clean(self) -> "Frames":
        """The same counts for a tensor whose padding is known to be finite."""
        cleaned = Frames(self.counts, self.dim, self.batch_dim, self._cache)
        cleaned.is_clean = True
        return cleaned

    def map(self, rule: Callable[[Tensor], Tensor]) -> "Frames":
        """The frames that a rule on counts, such as a layer's ``output_frames``, makes of these."""
        counts = rule(self.counts)
        return self if counts is self.counts else Frames(counts, self.dim, self.batch_dim)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """What ``make`` derives from the counts, made once for each ``key``."""
        if is_capturing():
            return make()
        key = key, torch.is_inference_mode_enabled()  # Autograd refuses what was made in that mode.
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    @property
    def is_known(self) -> bool:
        """Whether the counts can be read without waiting for a device or freezing a graph."""
        return is_plain_cpu(self.counts)

    def tolist(self) -> list[int]:
        """The counts. Unless ``is_known``, the first call waits for the device."""
        return self.cached("list", self.counts.tolist)

    @property
    def shortest(self) -> float:
        """The least count. Operators ask for it several times each."""
        if "shortest" not in self._cache:
            self._cache["shortest"] = min(self.tolist(), default=math.inf)
        return self._cache["shortest"]

    def are_all(self, size: int) -> bool:
        """Whether each row is known to have ``size`` frames or more."""
        return self.is_known and min(self.tolist(), default=size) >= size

    def on(self, device: torch.device) -> Tensor:
        """The counts as a tensor on ``device``."""
        return self.cached(device, lambda: upload(self.counts, device))

    def relative(self, x: Tensor) -> Tensor:
        """SpeechBrain's relative lengths for ``x``, which round to the counts."""
        return on_device(to_lengths(self.counts, x.size(self.dim)), x.device)

    def mask(self, x: Tensor) -> Tensor:
        """``[batch, time]``, True on the own frames of each row of ``x``."""
        size, device = x.size(self.dim), x.device
        return self.cached(
            ("mask", size, device), lambda: upload(frame_mask(self.counts, size), device)
        )

    def padding_mask(self, x: Tensor) -> Tensor:
        """``[batch, time]``, True on the padding of ``x``."""
        return self.cached(("padding", x.size(self.dim), x.device), lambda: ~self.mask(x))

    def own_places(self, size: int, device: torch.device) -> Tensor:
        """Where the rows' own frames lie once ``[batch, size]`` is flattened."""
        return self.cached(
            ("own", size, device),
            lambda: upload(frame_mask(self.counts, size).flatten().nonzero().squeeze(1), device),
        )

    def spread(self, own: Tensor, size: int) -> Tensor:
        """A flattened ``[batch, size]`` with ``own`` at ``own_places``, and zeros elsewhere."""
        places = self.own_places(size, own.device)
        # Flat, since a CPU's batch norm goes wrong on some orders of a gradient with four axes.
        flat = own.flatten(1)
        y = flat.new_zeros(len(self) * size, flat.size(1))
        # The second is faster, but autograd would keep `own` for it.
        y = y.index_put_((places,), flat) if own.requires_grad else y.index_copy_(0, places, flat)
        return y.unflatten(1, own.shape[1:])

    def fill(self, x: Tensor, value: float = 0.0) -> Tensor:
        """Replace what lies past each row's end. It selects, so NaN there cannot spread."""
        size = x.size(self.dim)
        if self.are_all(size):
            return x
        if self._repays_slicing(x):
            return Tails(0, self.dim, self.tolist()).filled(x, value)
        return self._select(x, self.mask(x), value, ("padding frames", size))

    def as_one_row(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """``function`` of the rows joined end to end, as a batch again with 0 for its padding."""
        size, dim = x.size(self.dim), self.dim
        counts = [min(count, size) for count in self.tolist()]
        tails = Tails(0, dim, counts)
        return tails.apart(function(tails.end_to_end(x)), size)

    def pad(self, x: Tensor, geometry: Geometry, fallback: str) -> Tensor:
        """``padding.pad``, with each row padded at its own end."""
        size, device = x.size(self.dim), x.device
        if self.are_all(size):
            return padding.pad(x, self.dim, geometry, fallback)
        if self._repays_slicing(x):
            how = size, geometry, fallback
            edges = self.cached(("edges", *how), lambda: self._edges(*how))
            tails = Tails(0, self.dim, [min(count, size) for count in self.tolist()])
            return tails.padded(x, geometry.left, padding.padded_size(size, geometry), edges)

        def sources() -> "tuple[Tensor, Tensor | None]":  # torch 2.6 cannot compile a union.
            index, keep = padding.source_frames(self.counts, size, geometry, fallback)
            reach = geometry.left + geometry.right
            if self.is_clean and self.is_known and reach + 1 == geometry.window:  # noqa: SIM102
                if keep[frame_mask(self.counts + reach, keep.size(1))].all():
                    return upload(index, device), None  # No own frame's window has a zero in it.
            return upload(index, device), upload(keep, device)

        key = (size, geometry, fallback, device, self.is_clean)
        index, keep = self.cached(key, sources)
        y = padding.take_frames(x, self.dim, index)
        return y if keep is None else self._select(y, keep, 0.0, ("zeros", key))

    def hold_last(self, x: Tensor) -> Tensor:
        """Repeat each row's last frame over its padding, along axis 1."""
        last = (self.on(x.device).unsqueeze(1) - 1).clamp(min=0)
        positions = torch.arange(x.size(1), device=x.device)
        return padding.take_frames(x, 1, torch.minimum(positions, last))

    def mean(self, x: Tensor) -> Tensor:
        """The mean over each row's own frames, whose axis is kept. An empty row gives 0."""
        count = along(self.on(x.device).clamp(min=1).unsqueeze(1), x, self.dim)
        wide = torch.promote_types(x.dtype, torch.float32)  # A sum can pass fp16's range.
        return (self.fill(x).sum(self.dim, keepdim=True, dtype=wide) / count).to(x.dtype)

    def _repays_slicing(self, x: Tensor) -> bool:
        is_possible = self.is_known and type(x) is Tensor and 0 < self.dim < x.dim()
        return is_possible and repays_slicing(x, len(self))

    def _edges(self, size: int, geometry: Geometry, fallback: str) -> tuple[Tensor, ...]:
        """The padded frames that repeat a row's own: their rows, their places and their sources."""
        index, keep = padding.source_frames(self.counts, size, geometry, fallback)
        is_own = index == torch.arange(index.size(1), device="cpu") - geometry.left
        rows, places = (keep & ~is_own).nonzero(as_tuple=True)
        return rows, places, index[rows, places]

    def _select(self, x: Tensor, keep: Tensor, value: float, key: Hashable) -> Tensor:
        # The CPU selects element by element, several times slower than it copies and fills frames.
        if is_plain_cpu(keep) and self.dim == 1 and x.dim() > 2 and x.is_contiguous():
            others = self.cached(key, lambda: (~keep).flatten().nonzero().squeeze(1))
            return x.flatten(0, 1).index_fill(0, others, value).view(x.shape)
        return torch.where(along(keep, x, self.dim), x, value)


# The type of a ``num_frames`` argument. TorchScript must read it as a tensor.
if TYPE_CHECKING:
    Counts = Tensor | Frames
else:
    Counts = Tensor

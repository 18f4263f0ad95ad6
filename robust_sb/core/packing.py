"""A batch with its padding taken out: groups of rows of like length, end to end on one axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_sb.core.frames import Frames


class Group(NamedTuple):
    """Rows that run together, padded to ``size``."""

    rows: list[int]
    size: int
    frames: Frames


def group_rows(counts: Sequence[int], price: float) -> list[list[int]]:
    """The rows from longest to shortest, split wherever that saves over ``price`` padded frames.

    >>> group_rows([10, 90, 12, 100], price=20)
    [[3, 1], [2, 0]]
    """

    def split(rows: list[int]) -> list[list[int]]:
        longest = counts[rows[0]]
        saved, at = max(((longest - counts[r]) * (len(rows) - i), i) for i, r in enumerate(rows))
        return [*split(rows[:at]), *split(rows[at:])] if saved > price else [rows]

    return split(sorted(range(len(counts)), key=lambda row: -counts[row]))


class Packing:
    """Turns ``[batch, size, features]`` into ``[1, frames, features]`` and back.

    Work that treats each frame by itself runs on that as it is. Work that needs rows runs
    ``by_group``. Within a group, a shorter row is continued by its last frame. ``price`` is what
    one more group costs, in frames; at 0, no padding is left.
    """

    def __init__(self, frames: Frames, size: int, price: float) -> None:
        self.frames, self.size = frames, size
        counts = np.minimum(frames.tolist(), size)
        self.groups = []
        sources, places, start = [], np.zeros((len(counts), size), np.int64), 0
        for rows in group_rows(counts.tolist(), price):
            rows = [row for row in rows if counts[row]]
            if rows:
                own, steps = counts[rows], np.arange(counts[rows[0]])
                self.groups.append(Group(rows, len(steps), Frames(torch.from_numpy(own))))
                held = np.minimum(steps, own[:, None] - 1) + size * np.array(rows)[:, None]
                places[rows, : len(steps)] = start + np.arange(held.size).reshape(held.shape)
                sources.append(held.ravel())
                start += held.size
        self._sizes = [len(part) for part in sources]
        self.sources = torch.from_numpy(np.concatenate(sources))
        self.places = torch.from_numpy(places)

    @staticmethod
    def of(frames: Frames, size: int, price: float) -> "Packing":
        """The packing of a batch with at least one frame, made once."""
        return frames.cached(
            ("packing", size, price), lambda: Packing(frames.along(1), size, price)
        )

    def pack(self, x: Tensor) -> Tensor:
        """Never reads the padding of ``x``."""
        return x.flatten(0, 1).index_select(0, self.sources).unsqueeze(0)

    def unpack(self, x: Tensor) -> Tensor:
        """The padded batch, with zeros past each row's end."""
        y = x.squeeze(0).index_select(0, self.places.view(-1))
        return self.frames.fill(y.unflatten(0, self.places.shape))

    def split(self, x: Tensor) -> list[Tensor]:
        """Each group's part of a packed tensor, as a padded batch."""
        parts = x.split(self._sizes, 1) if len(self._sizes) > 1 else [x]
        return [
            part.reshape(len(group.rows), group.size, *x.shape[2:])
            for part, group in zip(parts, self.groups, strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of ``split``."""
        flat = [part.reshape(1, -1, *part.shape[2:]) for part in parts]
        return torch.cat(flat, 1) if len(flat) > 1 else flat[0]

    def by_group(self, function: Callable[[Tensor, Frames], Tensor], x: Tensor) -> Tensor:
        """Run ``function``, which keeps the number of frames, on each group and its frames."""
        pairs = zip(self.split(x), self.groups, strict=True)
        return self.join([function(part, group.frames) for part, group in pairs])

"""A batch with its padding taken out: the rows' frames end to end on one axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.lengths import upload

SKEWED = 1 / 3  # A batch is skewed if one split drops more than this share of it.


class Group(NamedTuple):
    """Rows that run together, padded to ``size``."""

    rows: list[int]
    size: int
    frames: Frames


def group_rows(
    counts: Sequence[int], price: float, only_if_skewed: bool = False
) -> list[list[int]]:
    """The rows from longest to shortest, split wherever that saves over ``price`` padded frames.

    >>> group_rows([10, 90, 12, 100], price=20)
    [[3, 1], [2, 0]]
    >>> group_rows([70, 90, 60, 100], price=20, only_if_skewed=True)
    [[3, 1, 0, 2]]
    """

    def split(rows: list[int]) -> list[list[int]]:
        longest = counts[rows[0]]
        saved, at = max(((longest - counts[r]) * (len(rows) - i), i) for i, r in enumerate(rows))
        if saved <= max(price, SKEWED * longest * len(rows) * only_if_skewed):
            return [rows]
        return [*split(rows[:at]), *split(rows[at:])]

    return split(sorted(range(len(counts)), key=lambda row: -counts[row]))


class Packing:
    """Turns ``[batch, size, features]`` into ``[1, frames, features]`` and back.

    Work that treats each frame by itself runs on that as it is. Work that needs rows runs
    ``by_group``, where a shorter row is continued by its last frame. ``price`` is what one more
    group costs, in frames.

    A CPU affords many groups and is slow to copy, so its groups lie in the packed tensor with their
    little padding. Another device gets one group unless the batch is skewed. Its packed tensor
    holds own frames only, and a group is gathered from that when it is needed.
    """

    def __init__(self, frames: Frames, size: int, price: float, device: torch.device) -> None:
        self.frames, self.size, self.is_tight = frames, size, device.type != "cpu"
        counts = np.minimum(frames.tolist(), size)
        self.groups = []
        sources, places, start = [], np.zeros((len(counts), size), np.int64), 0
        for rows in group_rows(counts.tolist(), price, only_if_skewed=self.is_tight):
            if rows := sorted(row for row in rows if counts[row]):
                own, steps = counts[rows], np.arange(counts[rows].max())
                inner = Frames(torch.from_numpy(own)).as_clean()
                self.groups.append(Group(rows, len(steps), inner))
                held = np.minimum(steps, own[:, None] - 1) + size * np.array(rows)[:, None]
                places[rows, : len(steps)] = start + np.arange(held.size).reshape(held.shape)
                sources.append(held.ravel())
                start += held.size
        self._sizes = [len(part) for part in sources]
        indices = [np.concatenate(sources), places.ravel()]
        if self.is_tight:
            own, kept, spread = np.unique(indices[0], return_index=True, return_inverse=True)
            indices = [own, spread[indices[1]], spread, kept]
        together = upload(torch.from_numpy(np.concatenate(indices)), device)  # In one copy.
        self.sources, self._places, *self._to_and_from_groups = together.split(
            [len(index) for index in indices]
        )

    @staticmethod
    def of(frames: Frames, x: Tensor, price: float) -> "Packing":
        """The packing of a batch with at least one frame, made once."""
        settings = x.size(1), price, x.device
        return frames.cached(("packing", *settings), lambda: Packing(frames.along(1), *settings))

    def pack(self, x: Tensor) -> Tensor:
        """The packed frames of a padded batch, whose padding is never read."""
        return x.flatten(0, 1).index_select(0, self.sources).unsqueeze(0)

    def unpack(self, x: Tensor) -> Tensor:
        """The padded batch, with zeros past each row's end."""
        y = x.squeeze(0).index_select(0, self._places)
        return self.frames.fill(y.unflatten(0, (len(self.frames), self.size)))

    def split(self, x: Tensor) -> list[Tensor]:
        """Each group's part of a packed tensor, as a padded batch."""
        if self.is_tight:
            x = x.index_select(1, self._to_and_from_groups[0])
        parts = x.split(self._sizes, 1) if len(self._sizes) > 1 else [x]
        return [
            part.reshape(len(group.rows), group.size, *x.shape[2:])
            for part, group in zip(parts, self.groups, strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of ``split``."""
        flat = [part.reshape(1, -1, *part.shape[2:]) for part in parts]
        y = torch.cat(flat, 1) if len(flat) > 1 else flat[0]
        return y.index_select(1, self._to_and_from_groups[1]) if self.is_tight else y

    def by_group(self, function: Callable[[Tensor, Frames], Tensor], x: Tensor) -> Tensor:
        """Run ``function``, which keeps the number of frames, on each group and its frames."""
        pairs = zip(self.split(x), self.groups, strict=True)
        return self.join([function(part, group.frames) for part, group in pairs])

"""Dealing batches out to the processes, and collecting what they found."""

from collections.abc import Collection, Iterator
from itertools import cycle, islice

from torch.utils.data import BatchSampler, Sampler

from robust_sb.core import ranks
from robust_sb.core.ranks import gather, prepare_to_exit

__all__ = ["Shard", "gather", "prepare_to_exit"]


class Shard(Sampler[list[int]]):
    """One process's batches: every ``world_size``-th of ``sampler``, in order, from ``rank`` on.

    Arguments
    ---------
    sampler : batch sampler
        It must give every process the same batches.
    even : bool
        Repeat the first batches until all processes have equally many, which training needs.
        Without it no utterance is repeated, as a score needs, and a process may get none.
    rank, world_size : int, optional
        By default, those of the running process group.

    Example
    -------
    >>> [list(Shard([[0], [1], [2]], even, rank=1, world_size=2)) for even in (False, True)]
    [[[1]], [[1], [0]]]
    """

    def __init__(
        self,
        sampler: Collection[list[int]] | BatchSampler,
        even: bool,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.sampler = sampler
        self.even = even
        self.rank = ranks.rank() if rank is None else rank
        self.world_size = ranks.world_size() if world_size is None else world_size

    def __len__(self) -> int:
        return len(range(0 if self.even else self.rank, len(self.sampler), self.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        return islice(islice(cycle(self.sampler), self.rank, None, self.world_size), len(self))

"""A padded batch, and what its rows give alone."""

from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import robust_sb
from robust_sb.ragged.tensor import plain

SIZES = (24, 9, 17, 9, 12)


def batch(*frame, sizes=SIZES, fill=torch.nan):
    x = torch.randn(len(sizes), max(sizes), *frame)
    for row, size in enumerate(sizes):
        x[row, size:] = fill
    return x, torch.tensor(sizes) / max(sizes)


def assert_rows_equal_alone(y, alone, x, sizes=SIZES):
    """Each row of ``y`` starts with what ``alone`` makes of that row's own frames."""
    for row, size in enumerate(sizes):
        expected = alone(x[row : row + 1, :size])[0]
        own = plain(y)[row][tuple(slice(n) for n in expected.shape)]
        assert_close(own, expected, rtol=0, atol=1e-4)


def multiplications(run):
    """torch's counter hooks every module, which must not keep ours from skipping the padding."""
    unwatched = mock.patch("robust_sb.swap.packed.is_watched", return_value=False)
    with unwatched, FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def counts_of(y, dim=1):
    return (robust_sb.lengths_of(y) * y.size(dim)).round().long().tolist()


class Residual(nn.Module):
    """A user's block, which mixes frames and knows nothing of lengths."""

    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x.transpose(1, 2)).transpose(1, 2)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)

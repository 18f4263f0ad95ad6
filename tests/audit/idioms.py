"""Small models that are written the way other toolkits write theirs. Time is axis 1."""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4


class Codec(nn.Module):
    """Pads to whole hops, by reflection where the input is long enough for that."""

    def __init__(self, hop=4, rounded=math.ceil):
        super().__init__()
        self.hop, self.rounded = hop, rounded
        self.down = nn.Conv1d(WIDTH, 6, 8, 4)
        self.up = nn.ConvTranspose1d(6, WIDTH, 4, 4)

    def forward(self, x):
        x, size = x.mT, x.size(1)
        extra = self.rounded(size / self.hop) * self.hop - size
        y = self.down(F.pad(x, (4, extra), "reflect" if size > 4 else "constant"))
        return self.up(y - y.mean(-1, True))[..., :size].mT


@torch.jit.script
def wavy(x):
    return x + x.sin().square()


class Scripted(nn.Module):
    def forward(self, x):
        return wavy(x)


class Conformer(nn.Module):
    """Subsamples the mask that it builds, shifts relative scores, and has a batch norm."""

    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.is_checkpointed = is_checkpointed
        self.embed = nn.Sequential(nn.Conv1d(WIDTH, 6, 3, 2), nn.Tanh(), nn.Conv1d(6, 6, 3, 2))
        self.table = nn.Parameter(torch.randn(1, 99, 6))
        self.conv, self.norm = nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6)

    def forward(self, x, x_lens):
        if x.size(1) < 7:
            raise Exception(f"{x.size(1)} frames are too short for subsampling")
        mask = (torch.arange(int(x_lens.max())) < x_lens[:, None])[:, None]
        x, mask = self.embed(x.mT).mT, mask[:, :, :-2:2][:, :, :-2:2]
        places = self.table[:, 50 - x.size(1) : 49 + x.size(1)]
        if self.is_checkpointed:
            x = checkpoint(self.attend, x, places, mask, use_reentrant=False)
        else:
            x = self.attend(x, places, mask)
        return self.norm(self.conv(x.mT)).mT, mask.sum((1, 2))

    def attend(self, x, places, mask):
        rows, size, _ = x.shape
        relative = torch.cat([torch.zeros(rows, size, 1), x @ places.mT], -1)
        relative = relative.view(rows, 2 * size, size)[:, 1:].view(rows, size, -1)[..., :size]
        scores = (x @ x.mT + relative).masked_fill(~mask, -1e9)
        return x + scores.softmax(-1) @ x * torch.linspace(1, 2, size)[:, None]


class Zipformer(nn.Module):
    """Works out its counts by a formula, and insists that they fit."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv1d(WIDTH, WIDTH, 7, 2)

    def forward(self, x, x_lens):
        x, x_lens = self.embed(x.mT).mT, (x_lens - 5) // 2
        assert x.size(1) == x_lens.max()
        mask = (torch.arange(x.size(1)) < x_lens[:, None])[..., None]
        return x - (x * mask).sum(1, True) / 2 / x_lens[:, None, None], x_lens


@lru_cache
def stacked_shape(shape):
    rows, size, width = shape
    return rows, size // 2, 2 * width


class Rearranging(nn.Module):
    """Takes its shapes from a cache, as einops does."""

    def forward(self, x):
        x = x.repeat_interleave(2, 1)
        y = x.reshape(stacked_shape(x.shape))
        return y - y.mean(1, True)


class Vocoder(nn.Module):
    """Overlap-add, divided by that of a window which has no axis for the rows."""

    def __init__(self):
        super().__init__()
        self.window = nn.Parameter(torch.hann_window(WIDTH) + 0.5)

    def forward(self, x):
        size = x.size(1)
        how = {"output_size": (1, 2 * size + 2), "kernel_size": (1, WIDTH), "stride": (1, 2)}
        y = F.fold((x * self.window).mT, **how)[:, 0, 0, 1:-1]
        envelope = F.fold(self.window.square().expand(1, size, -1).mT, **how).squeeze()[1:-1]
        return y / envelope


class Tapered(nn.Module):
    """Fills in a table of the padded size, and uses it as one more feature."""

    def forward(self, x):
        table = torch.zeros(len(x), x.size(1), 2)
        table[..., 0] = torch.hann_window(x.size(1))
        return torch.cat([x, table], 2)


class Downsample(nn.Module):
    def forward(self, x):
        missing = -x.size(1) % 3
        if missing > 0:
            x = torch.cat([x, x[:, -1:].expand(-1, missing, -1)], 1)  # The branch.
        return x.reshape(len(x), -1, 3, WIDTH).mean(2)


class Standardised(nn.Module):
    """Divides by a deviation. With ``by_row``, in a way that cannot stay batched."""

    def __init__(self, eps, by_row):
        super().__init__()
        self.eps, self.by_row, self.gain = eps, by_row, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x * self.gain
        mean = x.sum(1, True) / x.size(1) if self.by_row else x.mean(1, True)
        return (x - mean) / (x.std(1, keepdim=True) + self.eps) + x.var(1, keepdim=True).sqrt()


BATCHED = {
    "true division": Codec,
    "NumPy's hop": lambda: Codec(np.prod([2, 2])),
    "other rounding": lambda: Codec(rounded=lambda hops: -math.floor(-round(hops, 3))),
    "scripted function": lambda: nn.Sequential(Codec(), Scripted(), Codec()),
    "subsampled mask": Conformer,
    "checkpoint": lambda: Conformer(is_checkpointed=True),
    "formula for counts": Zipformer,
    "cached shapes": Rearranging,
    "expanded window": Vocoder,
    "table": Tapered,
}

"""Small steps of PyTorch code, each from `[batch, time, width]` to the same with another time.

To test a new rule, add a step that uses it. Each is compared with the rows alone, by itself and in
random programs. The width is even, and `w` holds the weights.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Weights(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.vector = nn.Parameter(torch.randn(width))
        self.kernel = nn.Parameter(torch.randn(width, width, 3) / width)
        self.square = nn.Parameter(torch.randn(1, 1, 3, 3) / 3)
        self.table = nn.Parameter(torch.randn(width, width))
        self.positions = nn.Parameter(torch.randn(1, 2000, width))
        self.lstm = nn.LSTM(width, width // 2, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(width, width // 2, bidirectional=True)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.block = nn.TransformerEncoderLayer(width, 2, 4, 0.0, batch_first=True)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def last(function):
    """For an operator that wants time last."""
    return lambda x, w: function(x.transpose(1, 2), w).transpose(1, 2)


def heads(x, w):
    batch, time, width = x.shape
    q = x.reshape(batch, time, 2, -1).transpose(1, 2).reshape(batch * 2, time, -1)
    y = torch.bmm(torch.bmm(q, q.transpose(1, 2)).softmax(-1), q)
    return y.view(batch, 2, time, -1).permute(0, 2, 1, 3).reshape(batch, time, width)


def causal(x, w):
    hidden = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
    return (x @ x.mT).masked_fill(hidden, -torch.inf).softmax(2) @ x


def stacked_frames(x, w):
    x = F.pad(x, (0, 0, 0, -x.size(1) % 2))
    return x.reshape(x.size(0), -1, 2 * x.size(2))[..., ::2]


def in_place(x, w):
    y = x.clone()
    y.sub_(x.mean(1, True)).mul_(w.vector)
    y[:, :, 0] = x[:, :, 1].cumsum(1)
    y[:, :1] *= 2
    return y


def into_zeros(x, w):
    y = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    y[:, :, :1] = x[:, :, :1]
    y[:, :, 1:] += x[:, :, 1:]
    return y - y.mean(1, keepdim=True) / 2


def packed(x, w):
    counts = torch.ones_like(x[..., 0]).sum(1).long().cpu()
    y = w.lstm(pack_padded_sequence(x, counts, batch_first=True, enforce_sorted=False))[0]
    return pad_packed_sequence(y, batch_first=True, total_length=x.size(1))[0]


def states(x, w):
    y, (h, c) = w.lstm(x)
    return y + torch.cat([h[-1], c[0] + c[-1]], 1).unsqueeze(1)


def resynthesis(x, w):
    how = {"n_fft": 4, "hop_length": 2, "window": torch.hamming_window(3).to(x), "win_length": 3}
    frames = torch.complex(x[..., :1], x[..., 1:2]).mT * torch.arange(1, 4).to(x)[:, None]
    wide = torch.istft(frames, length=2 * x.size(1) - 1, **how)
    return wide[:, ::2, None] * x + torch.istft(frames, 4, 2, center=False).sum(1)[:, None, None]


def spectrum(x, w):
    window = torch.hann_window(4, dtype=x.dtype, device=x.device)
    y = torch.stft(x[..., 0], 4, 2, window=window, pad_mode="replicate", return_complex=True)
    return torch.view_as_real(y).square().sum((1, 3)).unsqueeze(2) * w.vector


def overlap_add(x, w):
    pairs = torch.stack([x, x.tanh()], 2).flatten(1, 2)
    places = torch.arange(x.size(1) + 1, device=x.device).unfold(0, 2, 1).flatten()
    return x.new_zeros(len(x), x.size(1) + 1, x.size(2)).index_add_(1, places, pairs)


def joint(x, w):
    return (x.unsqueeze(2) + x[:, ::2].unsqueeze(1)).tanh().mean(2)


def each_row(x, w):
    return torch.stack([row - row.mean(0) for row in x])


def reordered(x, w):
    order = torch.arange(len(x), device=x.device).roll(1)
    return (x[order] * x[order].amax(1, True))[order.argsort()]


# These stay batched, and are exact as a recipe's own code too.
BY_RULE = {
    "arithmetic": lambda x, w: (2 * x - 1).abs().log1p() / 2,
    "log of padding": lambda x, w: (F.pad(x, (0, 0, 1, 0), value=1)[:, 1:].square() + 1e-3).log(),
    "weights": lambda x, w: x * w.vector + w.vector / (1 + x.square()),
    "where": lambda x, w: torch.where(x > 0, x, w.vector),
    "activations": lambda x, w: F.gelu(F.prelu(x.mT, w.vector).mT) + F.logsigmoid(x),
    "copies": lambda x, w: x.clone().contiguous().to(x.dtype) + torch.ones_like(x).sum(1, True) / 9,
    "reversal": lambda x, w: Reversal.apply(x),
    "positions": lambda x, w: x + w.positions[:, : x.size(1)],
    "linear": lambda x, w: F.linear(x, w.matrix, w.vector),
    "folded linear": lambda x, w: (x.reshape(-1, x.size(2)) @ w.matrix).view(x.shape),
    "embedding": lambda x, w: F.embedding(x.argmax(2), w.table) + w.table[x.argmin(2)],
    "drop first": lambda x, w: x[:, 1:],
    "drop last": lambda x, w: x[:, :-1],
    "every other": lambda x, w: x[:, ::2],
    "last three": lambda x, w: x[:, -3:],
    "ends": lambda x, w: x * x[:, -1].unsqueeze(1).tanh() + x[:, 0, None],
    "narrow": lambda x, w: x.narrow(1, 1, x.size(1) - 1),
    "features": lambda x, w: torch.cat(x.chunk(2, 2)[::-1], 2).flip(2).roll(1, -1),
    "picked features": lambda x, w: x[..., list(range(x.size(2)))[::-1]],
    "gather": lambda x, w: x + x.gather(1, x.argmax(1, True)) + x.gather(2, x.argmin(2, True)),
    "prefix": lambda x, w: torch.cat([w.vector.expand(len(x), 1, -1), x], 1),
    "stack": lambda x, w: torch.stack([x, x.tanh()], 1).mean(1),
    "interleave": lambda x, w: torch.stack([x, -x], 2).flatten(1, 2),
    "repeat each": lambda x, w: x.repeat_interleave(2, 1),
    "stacked frames": stacked_frames,
    "broadcast summary": lambda x, w: (
        x + x.mean(1)[:, None].expand(-1, x.size(1), -1).sum(1, True) / 9
    ),
    "repeated summary": lambda x, w: x.amax(1, True).repeat(1, x.size(1), 1).cumsum(1) / 9,
    "each row": each_row,
    "reordered": reordered,
    "in place": in_place,
    "into zeros": into_zeros,
    "mean": lambda x, w: x - x.mean(1, keepdim=True) / 2,
    "mean of all": lambda x, w: x - x.mT.flatten(1).mean(1).view(-1, 1, 1),
    "out": lambda x, w: x * torch.amax(x.detach(), 1, True, out=x.new_empty(0)).tanh(),
    "sum": lambda x, w: x + x.sum((1, 2), keepdim=True) / 50,
    "extremes": lambda x, w: x * x.max(1, True).values + x.amin(1, True) + x.logsumexp(1, True),
    "spread": lambda x, w: x / (x.var(1, False, True) + 1) + x.std((1, 2), keepdim=True),
    "norm": lambda x, w: x / (1 + x.norm(dim=1, keepdim=True)) + F.normalize(x, dim=2),
    "softmax": lambda x, w: x.softmax(1) + x.log_softmax(1) / 9 + x.softmax(2),
    "cumsum": lambda x, w: x.cumsum(1) / 3 + x.sigmoid().cumprod(1),
    "similarity": lambda x, w: x * F.cosine_similarity(w.vector, x, -1).unsqueeze(2),
    "sorted features": lambda x, w: x.sort(2).values + x.topk(1, 2).values,
    "layer norm": lambda x, w: F.layer_norm(x, x.shape[2:], w.vector, eps=0.1),
    "layer norm over time": lambda x, w: F.layer_norm(x, x.shape[1:], eps=0.1),
    "group norm": last(lambda x, w: F.group_norm(x, x.size(1) // 2, w.vector, w.vector, 0.1)),
    "instance norm": last(lambda x, w: F.instance_norm(x, weight=w.vector, eps=0.1)),
    "batch norm": last(
        lambda x, w: F.batch_norm(x, w.vector.detach(), w.vector.detach().exp(), w.vector)
    ),
    "zeros": lambda x, w: F.pad(x, (0, 0, 1, 2), value=0.5),
    "cropping pad": lambda x, w: F.pad(x, (0, 0, 2, -1)),
    "reflect": last(lambda x, w: F.pad(x, (1, 2), "reflect")),
    "replicate": last(lambda x, w: F.pad(x, (2, 1), "replicate")),
    "circular": last(lambda x, w: F.pad(x, (1, 1), "circular")),
    "convolution": last(lambda x, w: F.conv1d(x, w.kernel, w.vector, padding=1)),
    "valid": last(lambda x, w: F.conv1d(x, w.kernel)),
    "strided": last(lambda x, w: F.conv1d(x, w.kernel, stride=2, padding=2, dilation=2)),
    "same": last(lambda x, w: F.conv1d(x, w.kernel, padding="same", dilation=3)),
    "transposed": last(lambda x, w: F.conv_transpose1d(x, w.kernel, w.vector, 2, 1, 1)),
    "trimmed": last(lambda x, w: F.conv_transpose1d(x, w.kernel)[..., : x.size(2)] + x),
    "two dimensions": lambda x, w: F.conv2d(x[:, None], w.square, stride=(2, 1), padding=1)[:, 0],
    "max pool": last(lambda x, w: F.max_pool1d(x, 3, 2, 1, ceil_mode=True)),
    "average pool": last(lambda x, w: F.avg_pool1d(x, 3, 1, 1)),
    "partial windows": last(lambda x, w: F.avg_pool1d(x, 3, 2, 1, True, False)),
    "global pool": last(lambda x, w: x * F.adaptive_avg_pool1d(x, 1) + F.adaptive_max_pool1d(x, 1)),
    "nearest": last(lambda x, w: F.interpolate(x, scale_factor=2)),
    "unfold": lambda x, w: x.unfold(1, 2, 1).prod(3),
    "blocks": last(lambda x, w: F.unfold(x[..., None], (3, 1), 1, (1, 0), (2, 1))[:, ::3]),
    "blocks of an image": lambda x, w: F.unfold(x[:, None], (2, x.size(2)), padding=(1, 0)).mT[
        ..., ::2
    ],
    "folded": last(
        lambda x, w: F.fold(x.repeat(1, 3, 1), (2 * x.size(2) + 1, 1), (3, 1), stride=2)[..., 0]
    ),
    "whole hops": last(lambda x, w: F.pad(x, (0, math.ceil(x.size(2) / 3) * 3 - x.size(2)))),
    "sorted": lambda x, w: x.sort(1).values,
    "difference": lambda x, w: x.diff(dim=1),
    "linear interpolation": last(lambda x, w: F.interpolate(x, scale_factor=1.5, mode="linear")),
    "normalised": lambda x, w: F.normalize(x, dim=1, eps=0.1),
    "to a size": last(lambda x, w: x + F.interpolate(x[..., ::2], x.size(2), mode="linear")),
    "corners": last(lambda x, w: F.interpolate(x, 5, mode="linear", align_corners=True)),
    "top": lambda x, w: x.topk(2, 1).values + x.topk(1, 1, largest=False).indices,
    "scatter": lambda x, w: x.scatter(2, x.argmax(2, True), x.amin(2, True)),
    "sized fourier": lambda x, w: torch.fft.rfft(x, 8, 1).real / 3,
    "resynthesis": resynthesis,
    "spectrum": spectrum,
    "attention": lambda x, w: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "heads": heads,
    "causal": causal,
    "einsum": lambda x, w: torch.einsum("btc,bcd->btd", x, torch.einsum("...tc,...td", x, x)) / 30,
    "fused attention": lambda x, w: F.scaled_dot_product_attention(x, x[:, ::2], x[:, ::2]),
    "fused causal": lambda x, w: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "multi-head": lambda x, w: (out := w.attention(x, x, x))[0] + out[1].sum(1).unsqueeze(2),
    "transformer": lambda x, w: w.block(x),
    "joint": joint,
    "distances": lambda x, w: x + torch.cdist(x, w.table[None]).amin(1, True),
    "lstm": states,
    "gru": lambda x, w: ((out := w.gru(x.transpose(0, 1)))[0] * out[1][1].sum(1, True)).transpose(
        0, 1
    ),
    "packed": packed,
    "loss": lambda x, w: F.mse_loss(x, x.tanh(), reduction="none").mean(1, True) + x,
}
# These have no rule, so that one operator runs row by row.
BY_ROW = {
    "median": lambda x, w: x - x.median(1, True).values,
    "resized": last(lambda x, w: x + F.interpolate(x[..., ::2], x.size(2))),
    "three bins": last(lambda x, w: F.adaptive_avg_pool1d(x, 3)),
    "pool of all": last(lambda x, w: x + F.avg_pool1d(x, x.size(2))),
    "fourier": lambda x, w: torch.fft.rfft(x, dim=1).real / 3,
    "last frame set": lambda x, w: (y := x.clone(), y.__setitem__((slice(None), -1), 0))[0],
}
# These move frames, which only an audited call may. As a recipe's own code they warn.
MOVING = {
    "flip": lambda x, w: x.flip(1),
    "roll": lambda x, w: x.roll(2, 1),
    "twice": lambda x, w: torch.cat([x, x.tanh()], 1),
    "suffix": lambda x, w: torch.cat([x, w.vector.expand(len(x), 1, -1)], 1),
    "repeated": lambda x, w: x.repeat(1, 2, 1),
    "halves": lambda x, w: x.chunk(2, 1)[-1],
}
# No rule can vouch for these. In a module the audit decides, and a recipe's own code warns.
DOUBTFUL = {
    "first half": lambda x, w: x[:, : (x.size(1) + 1) // 2],
    "divided by size": lambda x, w: x + x.sum(1, True) / x.size(1),
    "overlap-add": overlap_add,
    "branch": lambda x, w: x * 2 if x.size(1) % 2 else x,
    "fifth frame": lambda x, w: x + x[:, min(4, int(x.size(1)) - 1), None],
    "reinterpreted": lambda x, w: x.reshape(len(x), x.size(2), x.size(1)).mT.contiguous(),
}
# Here the frames or their number leave torch unseen, so only an audit finds them.
UNSEEN = {
    "ramp": lambda x, w: x * torch.linspace(0, 1, x.size(1)).to(x)[:, None],
    "scaled by root": lambda x, w: x / x.size(1) ** 0.5,
    "NumPy": lambda x, w: (
        x + torch.from_numpy(x.detach().cpu().numpy().mean(1, keepdims=True)).to(x)
    ),
}
STEPS = BY_RULE | BY_ROW | MOVING | DOUBTFUL | UNSEEN

"""Random programs that handle their own padding, each trained by a Brain with and without us."""

import random
from functools import partial

import torch
import torch.nn.functional as F

import robust_sb
from tests.running.scripts.with_own_masks import trained


def pooled(h, m):
    return (h * m).sum(1) / m.sum(1)


def attended(s, h, m):
    return s.w.attention(h, h, h, key_padding_mask=m[..., 0] == 0)[0], m


def with_token(s, h, m):
    return torch.cat([s.w.token.expand(s.B, 1, -1), h], 1), F.pad(m, (0, 0, 1, 0), value=1)


def first_half(s, h, m):
    size = h.size(1) // 2 + 1
    return h[:, :size], m[:, :size]


def mixed(s, h, m):
    h = h * m
    return h + 0.3 * (h[s.perm] - h), m.maximum(m[s.perm])


# Each takes the Step, frames and their mask, and returns new frames and their mask.
STEPS = {
    "linear": lambda s, h, m: (s.w.critic(h).tanh(), m),
    "dropout": lambda s, h, m: (s.w.dropout(h), m),
    "convolution": lambda s, h, m: (s.w.conv((h * m).mT).mT, m),
    "stride": lambda s, h, m: (s.w.down((h * m).mT).mT, m[:, ::2]),
    "every other": lambda s, h, m: (h[:, ::2], m[:, ::2]),
    "upsampling": lambda s, h, m: (h.repeat_interleave(2, 1), m.repeat_interleave(2, 1)),
    "GRU": lambda s, h, m: (s.w.gru(h)[0], m),
    "centred": lambda s, h, m: (h - pooled(h, m)[:, None], m),
    "excited": lambda s, h, m: (h * ((h * m).mean(1, True) / m.mean(1, True)).sigmoid(), m),
    "batch's mean": lambda s, h, m: (h - (h * m).mean((0, 1)) / m.mean(), m),
    "attention": attended,
    "token": with_token,
    "first half": first_half,
    "mixup": mixed,
}
HEADS = {
    "sums": lambda s, h, m: (h.square() * m).sum() / m.sum(),
    "means": lambda s, h, m: (h.square() * m).mean() / m.mean(),
    "row means": lambda s, h, m: (h * m).mean(1) / m.mean(1),
    "mse": lambda s, h, m: F.mse_loss(h * m, m.expand(h.shape)),
    "selected": lambda s, h, m: h[m[..., 0] > 0].square().mean(),
    "maximum": lambda s, h, m: h.masked_fill(m == 0, -9).amax(1),
    "classes": lambda s, h, m: F.cross_entropy(s.w.head(pooled(h, m)), s.labels, reduction="none"),
    "contrast": lambda s, h, m: (pooled(h, m) @ s.pool(s.x).T).log_softmax(1).diagonal(),
}


def program(steps, head, s):
    h, m = s.h, s.m
    for name in steps:
        h, m = STEPS[name](s, h, m)
    return HEADS[head](s, h, m)


def verdict(seed):
    """`exact` if the losses, calls and weights are python's, else `silent`. And what was run."""
    dice = random.Random(seed)
    steps, head = dice.choices(list(STEPS), k=dice.randint(1, 3)), dice.choice(list(HEADS))
    place, rows = dice.choice(["module", "forward", "objectives"]), dice.choice([3, 4])
    batches = [[dice.randint(3, 14) for _ in range(rows)] for _ in range(3)]
    train, valid = [[16, *(dice.choice([4, 8]) for _ in range(rows - 1))], batches[0]], batches[1:]
    run = partial(trained, partial(program, steps, head), place, train, valid)
    expected, found = run(), run(partial(robust_sb.convert, length_aware=True))
    wrong = [
        name
        for name, value in expected.items()
        if not torch.allclose(*map(torch.as_tensor, (value, found[name])), 1e-4, 1e-5)
    ]
    return "silent" if wrong else "exact", f"{steps} {head} in {place} on {train + valid}: {wrong}"

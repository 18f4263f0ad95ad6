"""Losses, models and glue that handle their own padding, as speech recipes write them.

Each takes a `Step`, and returns a loss, a loss or an embedding for each row, or frames. Nothing
here knows of robust_sb. `with_own_masks.py` trains them.
"""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from speechbrain.dataio.dataio import length_to_mask
from speechbrain.nnet import losses
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WIDTH, CLASSES = 4, 3


class Parts(nn.Module):
    """The layers and the state that the cases draw on."""

    def __init__(self):
        super().__init__()
        self.enc, self.teacher, self.critic = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head, self.score = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 1)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.down = nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)
        self.gru, self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.GRUCell(WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4, 0.1, batch_first=True)
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)
        self.token, self.codes = (
            nn.Parameter(torch.randn(WIDTH)),
            nn.Parameter(torch.randn(5, WIDTH)),
        )
        self.teacher.requires_grad_(False)
        self.register_buffer("average", torch.randn(5, WIDTH))
        self.register_buffer("queue", torch.randn(8, WIDTH))
        self.history, self.schedule = np.zeros(1), iter([1 + i / 9 for i in range(99)])


class Step:
    """A padded batch `x` with its relative `lens`, counts `n` and mask `m`, and the layers `w`."""

    def __init__(self, x, lens, labels, w):
        self.x, self.lens, self.labels, self.w = x, lens, labels, w
        self.B, self.T = x.shape[:2]
        self.n = (lens * self.T).round().long()
        self.own = torch.arange(self.T) < self.n[:, None]
        self.m = self.own[..., None].float()
        self.h = w.enc(x).tanh()
        self.e = (self.h - x).square()
        self.perm = torch.arange(self.B).roll(1)

    def pool(self, h=None, m=None):
        h, m = self.h if h is None else h, self.m if m is None else m
        return (h * m).sum(1) / m.sum(1)

    def views(self):
        return F.normalize(self.pool(), dim=1), F.normalize(self.pool(self.x), dim=1)

    def frame_labels(self, padding=-100):
        return ((self.labels[:, None] + torch.arange(self.T)) % CLASSES).masked_fill(
            ~self.own, padding
        )


def in_place_correction(s):
    y = (s.h * s.m).mean(1)
    y /= s.lens[:, None]
    return y


def statistics(s):
    mean = (s.h * s.m).mean(1, keepdim=True) / s.lens[:, None, None]
    spread = (((s.h - mean) * s.m).square().mean(1) / s.lens[:, None] + 1e-3).sqrt()
    return torch.cat([mean[:, 0], spread], 1)


def si_snr(s):
    a, b = ((v - s.pool(v)[:, None]) * s.m for v in (s.h, s.x))
    target = (a * b).sum(1, True) / (b.square().sum(1, True) + 1e-3) * b
    return -(target.square().sum(1) / ((a - target).square().sum(1) + 1e-3) + 1).log10()


def permutation_invariant(s):
    both = [((s.h - t).square() * s.m).mean((1, 2)) / s.lens for t in (s.x, s.x.flip(2))]
    return torch.stack(both).min(0).values


def focal(s):
    each = F.cross_entropy(s.w.head(s.h).mT, s.frame_labels(0), reduction="none")
    return ((1 - (-each).exp()) ** 2 * each * s.own).mean() / s.own.float().mean()


def packed(s):
    rows = pack_padded_sequence(s.h, s.n, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(s.w.lstm(rows)[0], batch_first=True, total_length=s.T)[0]


def cell_loop(s):
    state = s.x.new_zeros(s.B, WIDTH)
    for t in range(s.T):
        state = torch.where(s.own[:, t, None], s.w.cell(s.h[:, t], state), state)
    return state


def attention_decoder(s):
    state = s.w.token.expand(s.B, -1)
    for _ in range(3):
        scores = torch.bmm(s.h, state[..., None]).masked_fill(~s.own[..., None], -1e9)
        state = s.w.cell(torch.bmm(scores.softmax(1).mT, s.h)[:, 0], state)
    return state


def reversed_by_length(s):
    steps = torch.arange(s.T)
    index = torch.where(s.own, s.n[:, None] - 1 - steps, steps)[..., None].expand(-1, -1, WIDTH)
    return s.w.gru(s.h.gather(1, index))[0].gather(1, index)


def info_nce(s, reduction="none"):
    a, b = s.views()
    return F.cross_entropy(a @ b.T / 0.2, torch.arange(s.B), reduction=reduction)


def sim_clr(s):
    z = torch.cat(s.views())
    logits = (z @ z.T).masked_fill(torch.eye(2 * s.B, dtype=torch.bool), -1e4)
    return F.cross_entropy(logits, torch.arange(2 * s.B).roll(s.B), reduction="none")


def supervised_contrast(s):
    z, same = s.views()[0], (s.labels[:, None] == s.labels).float()
    return -((z @ z.T).log_softmax(1) * same).sum(1) / same.sum(1)


def hardest_triplet(s):
    z, same = s.pool(), s.labels[:, None] == s.labels
    gaps = (z[:, None] - z).square().sum(2)
    return F.relu((gaps * same).amax(1) - gaps.masked_fill(same, 9).amin(1) + 0.2)


def barlow(s):
    a, b = ((v - v.mean(0)) / (v.std(0) + 0.1) for v in s.views())
    return (a.T @ b / s.B - torch.eye(WIDTH)).square().sum()


def moco(s):
    a, b = s.views()
    logits = torch.cat([(a * b).sum(1, True), a @ s.w.queue.clone().T], 1)
    s.w.queue.copy_(torch.cat([b.detach(), s.w.queue])[:8])
    return -logits.log_softmax(1)[:, 0]


def predictive_coding(s):
    frames, targets = s.h[:, :-1][s.own[:, 1:]], s.x[:, 1:][s.own[:, 1:]]
    return F.cross_entropy(frames @ targets.T, torch.arange(len(frames)))


def mixup(mix, is_hidden=False):
    def case(s):
        x = s.h * s.m if is_hidden else s.x
        scores = s.w.head(s.pool(s.w.critic(mix(x, x[s.perm])).tanh(), s.m.maximum(s.m[s.perm])))
        return 0.7 * F.cross_entropy(scores, s.labels) + 0.3 * F.cross_entropy(
            scores, s.labels[s.perm]
        )

    return case


def mixup_by_lengths(s):
    h, lens = s.w.critic(s.x + 0.3 * (s.x[s.perm] - s.x)), s.lens.maximum(s.lens[s.perm])
    m = length_to_mask((lens * h.size(1)).round(), h.size(1))[..., None]
    return (h * m).mean(1) / lens[:, None]


def crop(cut):
    def case(s):
        e, m = cut(s.e, s.T), cut(s.m, s.T)
        return (e * m).sum() / m.sum()

    return case


def random_crop(s):
    start = random.randint(0, 2)
    e, m = s.e[:, start : start + s.T // 2], s.m[:, start : start + s.T // 2]
    return (e * m).mean() / m.mean()


def with_token(is_first):
    def case(s):
        order = 1 if is_first else -1
        h = torch.cat([s.w.token.expand(s.B, 1, -1), s.h][::order], 1)
        own = torch.cat([torch.ones(s.B, 1, dtype=torch.bool), s.own][::order], 1)
        return s.w.attention(h, h, h, key_padding_mask=~own)[0][:, 0 if is_first else -1]

    return case


def token_at_each_end(s):
    h = F.pad(s.h * s.m, (0, 0, 0, 1))
    at_end = (torch.arange(s.T + 1) == s.n[:, None])[..., None]
    return (h + at_end * s.w.token).square().sum(1) / (s.n[:, None] + 1)


def nearest(s, codes):
    return torch.cdist(s.h, codes[None].expand(s.B, -1, -1)).argmin(2)


def quantiser(s):
    q = s.w.codes[nearest(s, s.w.codes)]
    pull = F.mse_loss(q * s.m, s.h.detach() * s.m) + F.mse_loss(s.h * s.m, q.detach() * s.m) / 4
    return s.h + (q - s.h).detach(), pull


def averaged_quantiser(s):
    index = nearest(s, s.w.average)
    q = s.w.average[index]
    picks = (F.one_hot(index, 5) * s.m).flatten(0, 1)
    means = picks.T @ s.h.detach().flatten(0, 1) / (picks.sum(0)[:, None] + 1)
    s.w.average.mul_(0.9).add_(0.1 * means)
    return ((s.h - q).square() * s.m).mean() / s.m.mean()


def diversity(s):
    use = ((s.h @ s.w.codes.T).softmax(2) * s.m).mean((0, 1)) / s.m.mean()
    return (use * use.log()).sum()


def residual_quantiser(s):
    rest, loss = s.h, 0
    for codes in s.w.codes, s.w.codes / 3:
        rest = rest - codes[(rest @ codes.T).argmax(2)]
        loss = loss + (rest.square() * s.m).mean((1, 2)) / s.lens
    return loss


def moving_teacher(update):
    def case(s):
        with torch.no_grad():
            for old, new in zip(s.w.teacher.parameters(), s.w.enc.parameters(), strict=True):
                update(old, new)
        return s.pool((s.h - s.w.teacher(s.x)).square())

    return case


def numpy_average(s):
    s.w.history += 0.1
    return s.pool(s.e) * float(s.w.history[0])


def distillation(s):
    student, teacher = s.h.log_softmax(2), s.w.teacher(s.x).softmax(2)
    return (F.kl_div(student, teacher, reduction="none") * s.m).mean() / s.m.mean()


def masked_prediction(s):
    hidden = (torch.rand(s.B, s.T) < 0.5) & s.own | (torch.arange(s.T) == 0)
    h = s.w.block(torch.where(hidden[..., None], s.w.token, s.h), src_key_padding_mask=~s.own)
    return F.mse_loss(h[hidden], s.x[hidden])


def variational(s):
    z = s.h + torch.randn_like(s.h) * s.w.critic(s.x).sigmoid()
    return s.pool((z - s.x).square()) + (s.h.square() * s.m).mean(1) / s.lens[:, None]


def critic(s, x):
    return s.w.score(s.w.conv((x * s.m).mT).mT.tanh())


def gradient_penalty(s):
    with torch.enable_grad():
        x = s.x.detach().requires_grad_()
        score = s.pool(s.w.critic(x).tanh()).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square()


def strided(s):
    h, m = s.w.down((s.h * s.m).mT).mT, s.m[:, ::2]
    return (h * m).mean(1) / m.mean(1)


def stacked_pairs(s):
    h, m = (F.pad(v, (0, 0, 0, int(s.T) % 2)) for v in (s.h * s.m, s.m))
    return s.pool(h.reshape(s.B, -1, 2 * WIDTH).square(), m[:, ::2])


def masked_batch_norm(s):
    mean = (s.h * s.m).sum((0, 1)) / s.m.sum()
    spread = ((s.h - mean).square() * s.m).mean((0, 1)) / s.m.mean()
    return (s.h - mean) / (spread + 0.1).sqrt() + s.x


LOSSES = {
    "sum over the mask's": lambda s: (s.e * s.m).sum() / s.m.sum(),
    "mean over the mask's": lambda s: (s.e * s.m).mean() / s.m.mean(),
    "mean over the mean length": lambda s: (s.e * s.m).mean() / s.lens.mean(),
    "mean times the entries": lambda s: (s.e * s.m).mean() * s.m.numel() / s.m.sum(),
    "mean of means": lambda s: (s.e * s.m).mean(1).mean() / s.m.mean(),
    "mean of the masked": lambda s: (s.e * s.m).mean(),
    "sum of the masked": lambda s: (s.e * s.m).sum() / 20,
    "sum for each utterance": lambda s: (s.e * s.m).sum() / s.B,
    "row mean over lens": lambda s: (s.e * s.m).mean((1, 2)) / s.lens,
    "two means over lens": lambda s: (s.e * s.m).mean(1).mean(1) / s.lens,
    "row sums over all frames": lambda s: (s.e * s.m).sum((1, 2)) / s.m.sum(),
    "filled": lambda s: s.e.masked_fill(~s.own[..., None], 0).mean(1) / s.lens[:, None],
    "where": lambda s: torch.where(s.own[..., None], s.e, 0).mean() / s.own.float().mean(),
    "selected": lambda s: s.e[s.own].mean(),
    "masked_select": lambda s: s.e.masked_select(s.own[..., None]).mean(),
    "loop over slices": lambda s: sum(e[:n].mean() for e, n in zip(s.e, s.n, strict=True)),
    "loop over means": lambda s: sum((s.e * s.m)[i].mean() / s.lens[i] for i in range(s.B)),
    "mse of the masked": lambda s: F.mse_loss(s.h * s.m, s.x * s.m),
    "l1 of the masked": lambda s: F.l1_loss(s.h * s.m, s.x * s.m) / s.m.mean(),
    "summed huber": lambda s: F.huber_loss(s.h * s.m, s.x * s.m, reduction="sum") / s.m.sum(),
    "mse by entry": lambda s: (F.mse_loss(s.h, s.x, reduction="none") * s.m).mean() / s.m.mean(),
    "weighted bce": lambda s: F.binary_cross_entropy_with_logits(s.h, (s.x > 0).float(), s.m),
    "ignored labels": lambda s: F.cross_entropy(s.w.head(s.h).mT, s.frame_labels()),
    "flat ignored labels": lambda s: F.cross_entropy(
        s.w.head(s.h).reshape(-1, CLASSES), s.frame_labels().flatten(), label_smoothing=0.1
    ),
    "weighted classes": lambda s: F.nll_loss(
        s.w.head(s.h).log_softmax(2).mT, s.frame_labels(), torch.tensor([1.0, 2, 3])
    ),
    "focal": focal,
    "weighted by length": lambda s: (s.pool(s.e).mean(1) * s.lens).sum() / s.lens.sum(),
    "weighted by energy": lambda s: (s.e * s.x.abs() * s.m).mean() / (s.x.abs() * s.m).mean(),
    "weighted by position": lambda s: s.pool(s.e * 0.9 ** torch.arange(s.T)[:, None]),
    "spectral convergence": lambda s: ((s.h - s.x) * s.m).norm() / (s.x * s.m).norm(),
    "deltas": lambda s: ((s.h[:, 1:] - s.h[:, :-1]).abs() * s.m[:, 1:]).mean() / s.m[:, 1:].mean(),
    "cosine": lambda s: (F.cosine_similarity(s.h, s.x + 1, dim=2) * s.own).mean(1) / s.lens,
    "si-snr": si_snr,
    "permutation invariant": permutation_invariant,
    "ctc": lambda s: F.ctc_loss(
        s.w.head(s.h).log_softmax(2).transpose(0, 1), s.labels[:, None] % 2 + 1, s.n, s.n * 0 + 1
    ),
    "SpeechBrain's mse": lambda s: losses.mse_loss(s.h, s.x, s.lens),
    "SpeechBrain's l1 by row": lambda s: losses.l1_loss(s.h, s.x, s.lens, reduction="batch"),
    "SpeechBrain's nll": lambda s: losses.nll_loss(
        s.w.head(s.h).log_softmax(2), s.frame_labels(0), s.lens, 0.1
    ),
    "SpeechBrain's kldiv": lambda s: losses.kldiv_loss(
        s.w.head(s.h).log_softmax(2), s.frame_labels(0), s.lens, 0.1, reduction="batchmean"
    ),
}
POOLING = {
    "sum over counts": lambda s: s.pool(),
    "mean over lens": lambda s: (s.h * s.m).mean(1) / s.lens[:, None],
    "mean over the mask's": lambda s: (s.h * s.m).mean(1) / s.m.mean(1),
    "mean over clamped lens": lambda s: (s.h * s.m).mean(1) / s.lens.clamp(min=1e-3).unsqueeze(1),
    "mean times the size": lambda s: (s.h * s.m).mean(1) * s.T / s.n[:, None],
    "mean times the mask's size": lambda s: (s.h * s.m).mean(1) * s.m.size(1) / s.m.sum(1),
    "mean times a ratio": lambda s: (s.h * s.m).mean(1) * (s.T / s.n)[:, None],
    "sum over size and lens": lambda s: (s.h * s.m).sum(1) / s.T / s.lens[:, None],
    "mean of the zero padded": lambda s: s.w.head(s.x.abs().mean(1) / s.lens[:, None]),
    "time last": lambda s: (s.h * s.m).mT.mean(-1, keepdim=True).squeeze(-1) / s.lens[:, None],
    "adaptive pool": lambda s: F.adaptive_avg_pool1d((s.h * s.m).mT, 1)[..., 0] / s.lens[:, None],
    "two means joined": lambda s: (
        torch.cat([(s.h * s.m).mean(1), (s.e * s.m).mean(1)], 1) / s.lens[:, None]
    ),
    "corrected in place": in_place_correction,
    "mean and spread": statistics,
    "maximum": lambda s: s.h.masked_fill(~s.own[..., None], -math.inf).amax(1),
    "attentive": lambda s: (s.h * (s.w.score(s.h) + (s.m - 1) * 1e9).softmax(1)).sum(1),
    "last frame": lambda s: s.w.gru(s.h)[0][torch.arange(s.B), s.n - 1],
    "running mean": lambda s: s.h.cumsum(1) / torch.arange(1, s.T + 1)[:, None],
    "batch norm of embeddings": lambda s: s.w.norm(s.pool()) + s.pool(s.x),
}
MODELS = {
    "frame-wise": lambda s: s.w.dropout(s.h),
    "masked convolutions": lambda s: s.w.conv(s.w.conv((s.h * s.m).mT).relu() * s.m.mT).mT,
    "strided convolution": strided,
    "stacked pairs": stacked_pairs,
    "attention": lambda s: s.w.attention(s.h, s.h, s.h, key_padding_mask=~s.own)[0],
    "fused attention": lambda s: F.scaled_dot_product_attention(s.h, s.h, s.x, s.own[:, None]),
    "transformer with dropout": lambda s: s.w.block(s.h, src_key_padding_mask=~s.own),
    "packed LSTM": packed,
    "GRU": lambda s: s.w.gru(s.h)[0],
    "reversed GRU": reversed_by_length,
    "loop of cells": cell_loop,
    "attention decoder": attention_decoder,
    "squeeze and excite": lambda s: s.h * ((s.h * s.m).mean(1, True) / s.m.mean(1, True)).sigmoid(),
    "masked batch norm": masked_batch_norm,
    "variational": variational,
    "masked prediction": masked_prediction,
    "dropped rows": lambda s: s.x + s.h * (torch.rand(s.B, 1, 1) < 0.7),
}
CONTRASTS = {
    "InfoNCE for each row": info_nce,
    "summed InfoNCE": lambda s: info_nce(s, "sum"),
    "similarities": lambda s: s.views()[0] @ s.views()[1].T,
    "SimCLR": sim_clr,
    "supervised": supervised_contrast,
    "rolled triplets": lambda s: F.triplet_margin_loss(
        *s.views(), s.views()[0].roll(1, 0), reduction="none"
    ),
    "hardest triplets": hardest_triplet,
    "Barlow twins": barlow,
    "queue of negatives": moco,
    "predictive coding": predictive_coding,
    "centred embeddings": lambda s: s.pool() - s.pool().mean(0),
}
AUGMENTATIONS = {
    "mixup by a difference": mixup(lambda x, other: x + 0.3 * (other - x)),
    "mixup by weights": mixup(lambda x, other: 0.7 * x + 0.3 * other),
    "mixup by lerp": mixup(lambda x, other: torch.lerp(x, other, 0.3)),
    "mixup in place": mixup(lambda x, other: x.clone().mul_(0.7).add_(other, alpha=0.3)),
    "mixup of hidden states": mixup(lambda x, other: x + 0.3 * (other - x), is_hidden=True),
    "mixup by a stack": mixup(lambda x, other: torch.stack([x, other]).mean(0)),
    "cutmix": mixup(lambda x, other: torch.where(torch.arange(WIDTH) < 2, x, other)),
    "mixup with new lengths": mixup_by_lengths,
    "first half": crop(lambda x, size: x[:, : size // 2]),
    "second half": crop(lambda x, size: x[:, size // 2 :]),
    "middle": crop(lambda x, size: x.narrow(1, size // 4, size // 2)),
    "fixed crop": crop(lambda x, size: x[:, 1:6]),
    "first chunk": crop(lambda x, size: x.split(size // 2, 1)[0]),
    "rolled": crop(lambda x, size: x.roll(size // 3, 1)),
    "flipped": crop(lambda x, size: x.flip(1)),
    "random crop": random_crop,
    "token in front": with_token(is_first=True),
    "token behind": with_token(is_first=False),
    "token at each row's end": token_at_each_end,
    "frames twice": crop(lambda x, size: torch.cat([x, x], 1)),
    "rows twice": crop(lambda x, size: torch.cat([x, x])),
}
QUANTISERS_TEACHERS_AND_CRITICS = {
    "quantiser": quantiser,
    "averaged codebook": averaged_quantiser,
    "codebook diversity": diversity,
    "residual quantiser": residual_quantiser,
    "Gumbel codes": lambda s: F.gumbel_softmax(s.h @ s.w.codes.T, hard=True) @ s.w.codes,
    "moving teacher": moving_teacher(lambda old, new: old.lerp_(new, 0.2)),
    "teacher moved by its data": moving_teacher(lambda old, new: old.data.lerp_(new.data, 0.2)),
    "NumPy state": numpy_average,
    "iterated schedule": lambda s: s.pool(s.e) * next(s.w.schedule),
    "distillation": distillation,
    "least squares critic": lambda s: (
        (((critic(s, s.x) - 1).square() + critic(s, s.h).square()) * s.m).mean() / s.m.mean()
    ),
    "hinge critic": lambda s: (F.relu(1 - critic(s, s.h)) * s.m).mean(1) / s.lens[:, None],
    "feature matching": lambda s: F.l1_loss(critic(s, s.h) * s.m, critic(s, s.x) * s.m),
    "relativistic critic": lambda s: s.pool(critic(s, s.h)) - s.pool(critic(s, s.x)).mean(),
    "gradient penalty": gradient_penalty,
}
KINDS = LOSSES, POOLING, MODELS, CONTRASTS, AUGMENTATIONS, QUANTISERS_TEACHERS_AND_CRITICS
NAMES = "loss", "pooling", "model", "contrast", "glue", "state"
CASES = {
    f"{kind}: {name}": case
    for kind, cases in zip(NAMES, KINDS, strict=True)
    for name, case in cases.items()
}

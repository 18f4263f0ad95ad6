"""Lets torch's SyncBatchNorm run on a CPU, with these in place of its GPU kernels."""

from contextlib import contextmanager
from unittest import mock

import torch


def total(x):
    return x.transpose(0, 1).flatten(1).sum(1)


def per_channel(x, *vectors):
    return [vector.view(1, -1, *[1] * (x.dim() - 2)) for vector in vectors]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, scales, running_mean, running_var, rate, eps, n):
    shares = (n / n.sum()).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, rate)
    running_var.lerp_(variance * n.sum() / (n.sum() - 1), rate)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, scale, eps):
    weight, bias, mean, scale = per_channel(x, weight, bias, mean, scale)
    return (x - mean) * scale * weight + bias


def batch_norm_backward_reduce(dy, x, mean, scale, *_):
    centred = total(dy * (x - per_channel(x, mean)[0]))
    return total(dy), centred, centred * scale, total(dy)


def batch_norm_backward_elemt(dy, x, mean, scale, weight, plain, centred, counts):
    n = counts.sum()
    mean, scale, weight, plain, centred = per_channel(x, mean, scale, weight, plain, centred)
    return (dy - plain / n - (x - mean) * scale**2 * centred / n) * scale * weight


@contextmanager
def on_a_cpu():
    kernels = {name: kernel for name, kernel in globals().items() if name.startswith("batch_norm")}
    with (
        mock.patch.multiple(torch, **kernels),
        mock.patch("torch._C._get_privateuse1_backend_name", lambda: "cpu"),
    ):
        yield

"""Random convolutions and products above the tuning thresholds, against stock both ways.

    python -m tests.fast.differential [cases] [seed]

The cases run in a child process with glibc's heap checks on, so a stray write ends it.
"""

import copy
import ctypes.util
import math
import os
import random
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from speechbrain.lobes.models.convolution import ConvolutionalSpatialGatingUnit, ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.Conformer import ConvolutionModule
from speechbrain.nnet.CNN import Conv1d, Conv2d

import robust_sb
from robust_sb.fast import selector
from robust_sb.swap.packed import with_kernels

ROOT = Path(__file__).parents[2]


def run_checked(cases, seed, **environment):
    checks = {"MALLOC_CHECK_": "3", "MALLOC_PERTURB_": "165"}
    checks["LD_PRELOAD"] = ctypes.util.find_library("c_malloc_debug") or ""
    code = f"from tests.fast.differential import compare_all; compare_all({cases}, {seed})"
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | checks | environment,
        capture_output=True,
        text=True,
    )


def rows_and_frames(rng, frame, elements):
    rows = rng.choice([1, 2, 3, 8])
    return rows, max(math.ceil(elements / (rows * frame)), 40) + rng.randrange(4)


def image_convolution(rng):
    usual = rng.random() < 0.5  # Half are drawn close to the tuned family.
    inputs = rng.choice([1, 1, 16, 17, 24, 32, 33, 64] if usual else [1, 2, 3, 4, 7, 8, 16, 32])
    groups = 1 if usual else rng.choice([g for g in (1, 1, 2, inputs) if inputs % g == 0])
    outputs = groups * rng.choice([16, 17, 24, 32] if usual else [1, 2, 16 // groups + 1])
    kernels, strides = ([3, 5], [1, 2]) if usual else ([1, 1, 3, 5, 7], [1, 2, 2, 3])
    bins = rng.choice([15, 20, 40, 81])
    shape = (
        *rows_and_frames(rng, bins * inputs, rng.choice([1 << 15] * 3 + [1 << 17, 1 << 19])),
        bins,
    )
    shape += (inputs,) if inputs > 1 or rng.random() < 0.3 else ()
    settings = {
        "kernel_size": (rng.choice(kernels), rng.choice(kernels)),
        "stride": (rng.choice(strides), rng.choice(strides)),
        "dilation": (1, 1) if usual else (rng.choice([1, 1, 2]), rng.choice([1, 1, 2])),
        "padding": rng.choice(["same", "same", "valid", "causal"]),
        "groups": groups,
        "bias": rng.random() < 0.7,
        "swap": rng.random() < 0.3,
    }
    if settings["kernel_size"] == (1, 1) and inputs < 8:
        settings["swap"] = False  # Stock is then channels-last, and itself crashes torch on AVX2.
    return Conv2d(outputs, input_shape=shape, **settings), shape


def sequence_convolution(rng):
    channels = rng.choice([8, 16, 17, 24, 31, 64, 100, 256])
    shape = (*rows_and_frames(rng, channels, 1 << 15), channels)
    settings = {
        "kernel_size": rng.choice([1, 3, 5, 9, 15, 31]),
        "stride": rng.choice([1, 1, 1, 2]),
        "dilation": rng.choice([1, 1, 1, 1, 2]) if shape[1] > 70 else 1,
        "padding": rng.choice(["same", "valid", "causal"]),
        "groups": rng.choice([channels] * 4 + [1]),
        "bias": rng.random() < 0.7,
        "default_padding": rng.choice([0, 0, 1, 2]),
    }
    return Conv1d(channels, input_shape=shape, **settings), shape


def dense_convolution(rng):
    channels = rng.choice([3, 24, 65, 128])
    shape = (*rows_and_frames(rng, channels, 1 << 15), channels)
    settings = {
        "kernel_size": rng.choice([1, 1, 3, 5, 7]),
        "dilation": rng.choice([1, 2, 3]),
        "padding": rng.choice(["same", "same", "causal", "valid"]),
        "padding_mode": rng.choice(["reflect", "replicate", "circular", "constant"]),
        "bias": rng.random() < 0.7,
    }
    if rng.random() < 0.3:
        shape, settings["skip_transpose"] = (shape[0], channels, shape[1]), True
    return Conv1d(rng.choice([128, 131]), in_channels=channels, **settings), shape


def gating_unit(rng):
    width = 2 * rng.choice([8, 16, 17, 40, 128, 515])
    shape = rng.randint(1, 9), rng.randint(32, 200), width
    return ConvolutionalSpatialGatingUnit(width, rng.choice([3, 7, 15, 31, 63])), shape


def conformer_convolution(rng):
    shape = rng.randint(1, 6), rng.randint(1, 150), rng.choice([8, 16, 18, 50, 144])
    settings = {"causal": rng.random() < 0.3, "bias": rng.random() < 0.7}
    return ConvolutionModule(shape[2], rng.choice([3, 15, 31]), **settings), shape


def product(rng):
    inputs, outputs = (rng.choice([96, 128, 129, 144, 255, 512, 1031]) for _ in range(2))
    shape = *rows_and_frames(rng, inputs * outputs, selector.MIN_PRODUCT), inputs
    layer = torch.nn.Linear(inputs, outputs, bias=rng.random() < 0.7)
    turn = rng.choice([torch.clone, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, ::2]])
    layer.weight.data = turn(layer.weight.data)
    return layer, shape


def documented_front_end(rng):
    settings = {"strides": (2, 2), "dropout": 0, "activation": torch.nn.GELU}
    return ConvolutionFrontEnd((8, 10, 80), 2, 1, (64, 32), **settings), (8, 400, 80)


def results(model, x):
    with torch.no_grad():
        plain = model(x)
    y = model(x.requires_grad_())
    weights = torch.arange(y.numel()).view(y.shape).sin() + 0.5
    return plain, y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], weights)


def compare_all(cases, seed):
    rng, tally = random.Random(seed), Counter()
    torch.manual_seed(seed)
    kinds = [image_convolution] * 2 + [sequence_convolution, gating_unit, conformer_convolution]
    kinds += [product, dense_convolution]
    selector.has_narrow_blas = lambda: True  # On any CPU.
    for case, kind in enumerate([documented_front_end, *rng.choices(kinds, k=cases)]):
        theirs, shape = kind(rng)
        print(case, shape, " ".join(repr(theirs).split()), file=sys.stderr, flush=True)
        for parameter in theirs.parameters():
            parameter.data.normal_(std=0.3)
        ours, x = robust_sb.convert(copy.deepcopy(theirs)), torch.randn(shape)
        inner = [m for m in ours.modules() if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d)]
        calls = Counter()
        for conv in inner:  # A tuned kernel skips this method.
            conv._conv_forward = counted(conv._conv_forward, calls)
        if kind is dense_convolution:
            robust_sb.convert(ours, length_aware=True)
            ours.forward = partial(ours.forward, lengths=torch.ones(len(x)))
        if kind is product:
            ours.weight.data, inner = theirs.weight.data, [ours]
            ours.forward = with_kernels(ours)
            calls[ours] = 2 * (not selector.is_tuned_product(x, ours.weight))
        for found, expected in zip(results(ours, x), results(theirs, x), strict=True):
            scale = max(float(expected.abs().max()), 1)
            torch.testing.assert_close(found, expected, rtol=0, atol=3e-4 * scale)
        tally[kind.__name__, "tuned" if calls.total() < 2 * len(inner) else "plain"] += 1
    for (name, path), count in sorted(tally.items()):
        print(name, path, count)


def counted(function, calls):
    def call(*args):
        calls[function] += 1
        return function(*args)

    return call


if __name__ == "__main__":
    cases, seed = map(int, [*sys.argv[1:], *["1000", "0"][len(sys.argv) - 1 :]])
    child = run_checked(cases, seed)
    print(child.stderr[-2000:] if child.returncode else child.stdout, end="")
    sys.exit(child.returncode)

"""Random programs, each compared with its rows alone in outputs and gradients.

Half of them have seen a batch of round lengths first. One in five handles its own padding, and is
compared with python instead: see `masking.py`.

python -m tests.ragged.programs 5000  prints a tally.
"""

import logging
import random
import sys
from collections import Counter
from contextlib import suppress
from logging.handlers import BufferingHandler

import torch
from torch import nn

import robust_sb
from robust_sb.ragged.notices import UNOWNED
from robust_sb.ragged.tensor import plain
from tests.ragged import masking
from tests.ragged.operators import STEPS, UNSEEN, Weights


class Program(nn.Module):
    def __init__(self, names, weights):
        super().__init__()
        self.names, self.weights = names, weights

    def forward(self, x):
        for name in self.names:
            x = STEPS[name](x, self.weights)
        return x


def padded(counts, width, size=None, fill=torch.nan, dtype=torch.float64):
    x = torch.randn(len(counts), size or max(counts), width, dtype=dtype)
    for row, count in zip(x, counts, strict=True):
        row[count:] = fill
    return x


def differences(run, alone, x, counts, weights, tolerance=1e-6):
    """What differs between `run` on the ragged batch and `alone` on each row: a list of words."""
    x, rows = x.requires_grad_(), range(len(counts))
    expected = [alone(x[row : row + 1, : counts[row]]) for row in rows]
    y = run(robust_sb.carry(x, torch.tensor(counts) / x.size(1)))
    try:
        found = (robust_sb.lengths_of(y) * y.size(1)).round().long().tolist()
    except ValueError:  # With no lengths, every frame has to be the row's own.
        found = [y.size(1)] * len(counts)
    if found != [part.size(1) for part in expected]:
        return ["lengths"]
    own = [plain(y)[row : row + 1, : found[row]] for row in rows]
    probes = [torch.randn(part.shape).to(part) for part in expected]
    sources = {"input": x, **dict(weights.named_parameters())}

    def results(parts):
        loss = sum((part * probe).sum() for part, probe in zip(parts, probes, strict=True))
        gradients = torch.autograd.grad(
            loss + 0 * weights.vector.sum(), [*sources.values()], allow_unused=True
        )
        gradients = [torch.zeros(()) if g is None else g.cpu() for g in gradients]
        return {"output": torch.cat(parts, 1).cpu(), **dict(zip(sources, gradients, strict=True))}

    ours, theirs = results(own), results(expected)
    scale = max(1, *(float(part.detach().abs().nan_to_num().max()) for part in theirs.values()))
    return [
        name
        for name in theirs
        if not torch.isclose(
            ours[name].double(), theirs[name].double(), 0, tolerance * scale, True
        ).all()
    ]


def draw(seed):
    """Stretches of a recipe's own code and of modules, and a batch on which each row runs alone."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        rows, width = dice.choice([2, 3, 4]), dice.choice([2, 4, 6])
        size = dice.randint(5, 20)
        if dice.random() < 0.3:  # All sizes coincide.
            rows = width = size = dice.choice([4, 6])
        counts = [dice.randint(max(1, size // 4), size) for _ in range(rows)]
        if dice.random() < 0.8:
            counts[dice.randrange(rows)] = size
        weights, parts = Weights(width).double(), []
        for _ in range(dice.randint(1, 3)):
            is_module = dice.random() < 0.5
            names = [name for name in STEPS if is_module or name not in UNSEEN]
            parts.append((is_module, dice.choices(names, k=dice.randint(1, 3))))
        x = padded(counts, width, size, dice.choice([0, 7]))
        whole = Program([name for _, names in parts for name in names], weights)
        try:
            with torch.no_grad():
                results = [whole(x[row : row + 1, :n]) for row, n in enumerate(counts)] + [whole(x)]
        except (RuntimeError, ValueError, IndexError):
            continue
        if min(counts) < size and all(y.numel() and y.abs().max() < 1e4 for y in results):
            return parts, weights, x, counts


def verdict(seed):
    """`exact`, `warned` or `silent`, and what was run."""
    if seed % 5 == 4:
        return masking.verdict(seed)
    parts, weights, x, counts = draw(seed)
    whole = Program([name for _, names in parts for name in names], weights)
    steps = [Program(names, weights) for _, names in parts]
    modules = [step for step, (is_module, _) in zip(steps, parts, strict=True) if is_module]

    def run(x):
        for step in steps:
            x = step(x)
        return x

    log, logger = BufferingHandler(1000), logging.getLogger("robust_sb")
    UNOWNED.said.clear()
    logger.addHandler(log)
    try:
        robust_sb.convert(modules, length_aware=True)
        if seed % 2:
            with suppress(RuntimeError, ValueError, IndexError):  # Not every program takes these.
                first = padded([24, 12, 24, 12][: len(counts)], x.size(2), fill=0)
                whole(first), run(robust_sb.carry(first, [1, 0.5, 1, 0.5][: len(first)]))
        wrong = differences(run, whole, x, counts, weights)
    finally:
        logger.removeHandler(log)
    said = [r.getMessage() for r in log.buffer if r.levelno >= logging.WARNING]
    is_warned = any("runs row by row, since" not in line for line in said)  # That one is exact.
    outcome = "exact" if not wrong else "warned" if is_warned else "silent"
    return outcome, f"{parts} on {counts} of {list(x.shape)}: {wrong}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger().addHandler(logging.NullHandler())
    tally = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcome, program = verdict(seed)
        except Exception as error:
            outcome, program = "raised", repr(error)
        tally[outcome] += 1
        if outcome in ("silent", "raised"):
            print(seed, outcome, program)
    print(dict(tally))

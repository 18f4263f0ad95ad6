"""What length-awareness costs a model that has no class of ours, on a CPU.

python -m benchmarks.foreign
"""

import copy
import importlib
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from speechbrain.lobes.models.ResNet import ResNet
from torch import Tensor, nn

import robust_sb
from benchmarks.options import make_parser, set_up
from benchmarks.tables import print_table
from benchmarks.timing import race
from benchmarks.workloads import Batch, length_aware, step, transformer

CPU = torch.device("cpu")
STEPS = 500


class Wrapper(nn.Module):
    """A user's thin module round one of ours."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self.inner(x, lengths)


def operators(_: float) -> None:
    """The models of the tests, on 16 rows of 75% speech."""
    models = importlib.import_module("tests.ragged.models")

    def rows() -> Iterator[list[object]]:
        for name, case in models.MODELS.items():
            stock = case.build().eval()
            counts = [size * case.scale for size in Batch.even(16, 60, 0.75).sizes]
            x, found = case.input(counts[0], 16), []
            for model in stock, length_aware(stock):
                for _ in range(2):  # The second call has no audit.
                    with models.FloatOperators() as counted:
                        case.run(model, x, counts, model is not stock)
                found.append(counted.count)
            yield [name, found[0], f"{found[1] / found[0]:.1f}"]

    print_table("Operators on floats in a forward pass", ["", "stock", "ours / stock"], rows())


def wrapper(seconds: float) -> None:
    inner = length_aware(transformer("branchformer", 512, 512, 4, 8, 3072))
    outer = robust_sb.convert(Wrapper(copy.deepcopy(inner)), length_aware=True)
    batch, rows = Batch.even(12, 200, 0.6, 512), []
    tiny = step(outer, Batch.even(2, 20, 0.75, 512), CPU, False)
    for _ in range(81):  # The next audit is then 162 calls away. ``audits`` times those.
        tiny()
    for label, train in {"Forward": False, "Training step": True}.items():
        steps = {"bare": step(inner, batch, CPU, train), "wrapped": step(outer, batch, CPU, train)}
        rows.append([label, race(steps, CPU, seconds, rounds=21)["wrapped"]])
    print_table("A wrapper round our Branchformer", ["", "speed, as a multiple of bare"], rows)


def audits(_: float) -> None:
    """The share of a training run that is spent in audits."""
    ladder: Any = importlib.import_module("robust_sb.audit.ladder")
    classifier = importlib.import_module("tests.ragged.models").Classifier(80, 128)
    models = {
        "ResNet": ResNet(80, channels=[4, 4, 8, 8], block_sizes=[1] * 4),
        "Convolution, batch norm and BiLSTM": classifier,
    }
    audit, spent, rows = ladder._Call._audit, [], []

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        audit(*args)
        spent.append(time.perf_counter() - start)

    for name, stock in models.items():
        model, start = length_aware(stock), time.perf_counter()
        optimizer = torch.optim.Adam(model.parameters())
        spent.clear()
        with patch.object(ladder._Call, "_audit", timed):
            for _ in range(STEPS):
                sizes = torch.randint(20, 120, (16,)).tolist()
                optimizer.zero_grad()
                model(robust_sb.carry(*Batch(sizes, (80,)).tensors(CPU))).square().mean().backward()
                optimizer.step()
        total = time.perf_counter() - start
        rows.append([name, f"{total:.0f}", len(spent), f"{sum(spent) / total:.1%}"])
    print_table(f"Audits in {STEPS} training steps", ["", "seconds", "audits", "share"], rows)


SECTIONS = {"operators": operators, "wrapper": wrapper, "audits": audits}

if __name__ == "__main__":
    options = make_parser(__doc__, SECTIONS, 10).parse_args()
    set_up(options)
    for section in options.only:
        SECTIONS[section](options.seconds)

"""Count a model's multiplications, operators and waits on a stand-in for a GPU.

python -m benchmarks.launches
"""

import importlib
import itertools
import logging
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import speechbrain as sb
import torch
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from speechbrain.nnet.losses import ctc_loss
from torch import Tensor, nn

import robust_sb
from benchmarks import workloads
from benchmarks.cliffs import between_audits
from benchmarks.tables import print_table
from benchmarks.timing import Step
from benchmarks.workloads import MIXED, Batch, encoder, length_aware, step


def gpu() -> Any:
    return importlib.import_module("tests.second_device")  # It changes torch for the whole process.


class Recipe(sb.Brain):
    """A recogniser's step, with CTC, or a classifier's."""

    def compute_forward(self, batch: Any, stage: sb.Stage) -> Any:
        x, lengths = batch.to(self.device).sig
        for name, module in self.modules.items():
            x = module(x, lengths) if name in self.hparams.take_lengths else module(x)
        return x.log_softmax(-1), lengths

    def compute_objectives(self, predictions: Any, batch: Any, stage: sb.Stage) -> Tensor:
        (scores, lengths), (tokens, token_lengths) = predictions, batch.tokens
        if scores.size(1) == 1:
            return nn.functional.nll_loss(scores[:, 0], tokens[:, 0])
        return self.hparams.ctc(scores, tokens, lengths, token_lengths)


def modules_of(chain: Any, width: int) -> dict[str, nn.Module]:
    return dict(chain.items(), output=nn.Linear(width, 30))


RECIPES: dict[str, Callable[[], dict[str, nn.Module]]] = {
    "Conformer recogniser": lambda: modules_of(workloads.recogniser("conformer", 2), 512),
    "ECAPA-TDNN": lambda: modules_of(workloads.ecapa(), 192),
    "wav2vec 2.0": lambda: modules_of({"model": workloads.Wav2Vec2(2)}, 768),
}


def training_step(name: str, is_ours: bool) -> Step:
    """A Brain's whole step, each time on a batch of another shape."""
    hparams = {"ctc": partial(ctc_loss, blank_index=0, reduction="batchmean")}
    with gpu().on():
        brain = Recipe(
            RECIPES[name](),
            partial(torch.optim.SGD, lr=0),
            hparams | {"take_lengths": ("normalize", "encoder", "model")},
            {"device": str(gpu().DEVICE)},
        )
        robust_sb.convert(brain, length_aware=True) if is_ours else None
        brain.on_fit_start()
        brain.modules.train()
    longest = itertools.count(16000, 320)

    def run() -> None:
        sizes = Batch.even(4, next(longest), 0.75).sizes
        rows = [{"sig": torch.randn(size), "tokens": torch.arange(1, 5)} for size in sizes]
        brain.fit_batch(PaddedBatch(rows))

    return run


def waits() -> None:
    rows = []
    for name in RECIPES:
        counts = []
        for run in training_step(name, False), training_step(name, True):
            with gpu().on(), between_audits():
                for _ in range(2):
                    gpu().COUNT.clear()
                    run()
            counts.append(gpu().COUNT["syncs"])
        rows.append([name, *counts])
    print_table(
        "Waits in a whole training step, with blocking uploads", ["", "stock", "ours"], rows
    )


def host_cost() -> None:
    x, mask, bias = torch.ones(16, 8, 4), torch.ones(16, 8, 1), nn.Parameter(torch.ones(4))
    ragged = robust_sb.carry(x, torch.linspace(1, 0.5, 16))
    operators: dict[str, Callable[[Tensor], Tensor]] = {
        "x.relu()": torch.relu,
        "F.gelu(x)": nn.functional.gelu,
        "2 * x": lambda x: 2 * x,
        "x + x": lambda x: x + x,
        "x * mask": lambda x: x * mask,
        "x + weight": lambda x: x + bias,
        "x * weight": lambda x: x * bias,
    }
    rows = []
    for name, run in operators.items():
        plain, ours = (
            min(timeit.repeat(partial(run, y), number=1000, repeat=7)) for y in (x, ragged)
        )
        rows.append([name, f"{(ours - plain) * 1e3:.0f}"])
    print_table("The host's added time for a ragged operator", ["", "microseconds"], rows)


def work() -> None:
    models = {
        "Branchformer": (encoder("branchformer"), MIXED),
        "Conformer": (encoder("conformer"), MIXED),
        "ECAPA-TDNN": (ECAPA_TDNN(80), Batch(MIXED.sizes, (80,))),
    }
    rows = []
    for name, (stock, batch) in models.items():
        pair = stock, length_aware(stock)
        for label, train in {"forward": False, "training": True}.items():
            counts = []
            for model in pair:
                with gpu().on():
                    run = step(model, batch, gpu().DEVICE, train)
                    gpu().COUNT.clear()
                    run()
                counts.append(gpu().COUNT.copy())
            theirs, ours = counts
            shares = (f"{ours[key] / theirs[key]:.2f}" for key in ("multiplications", "operators"))
            rows.append([f"{name}, {label}", *shares])
    title = f"On a stand-in for a GPU, at {MIXED.speech:.0%} speech, over stock's"
    print_table(title, ["", "multiplications", "operators"], rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    host_cost()
    work()
    waits()

"""Train one case of `self_masking.py`, and save its losses, calls and weights.

python with_own_masks.py RESULTS.pt PLACE CASE
"""

import random
import sys
from functools import partial

import speechbrain as sb
import torch
from speechbrain.dataio.batch import PaddedBatch

from tests.running.scripts.self_masking import CASES, CLASSES, WIDTH, Parts, Step

# The first batch has round lengths, and the second has no audit of its own unless they differ.
TRAIN = [(16, 4, 8, 4), (13, 5, 10, 7), (9, 12, 3)]
VALID = [(4, 14, 9, 6), (11, 5, 8)]


class Whole(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.w = case, Parts()

    def forward(self, x, lens, labels):
        return self.case(Step(x, lens, labels, self.w))


class Recipe(sb.Brain):
    def compute_forward(self, batch, stage):
        self.calls.append(len(batch))
        if self.hparams.place == "module":
            return self.modules.model(*batch.sig, batch.label)
        return self.run_case(batch) if self.hparams.place == "forward" else None

    def run_case(self, batch):
        return self.hparams.case(Step(*batch.sig, batch.label, self.modules.model))

    def compute_objectives(self, outputs, batch, stage):
        outputs = self.run_case(batch) if outputs is None else outputs
        x, lens = batch.sig
        m = (torch.arange(x.size(1)) < (lens * x.size(1)).round()[:, None])[..., None]
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return sum(
            ((y - 1).square() * m).sum() / m.sum() if y.dim() == 3 else (y + y.sin() / 2).mean()
            for y in outputs
        )

    def on_stage_end(self, stage, loss, epoch):
        self.losses.append(loss)


def loader(batches):
    sizes = [size for batch in batches for size in batch]
    rows = [{"sig": torch.randn(n, WIDTH), "label": i % CLASSES} for i, n in enumerate(sizes)]
    return torch.utils.data.DataLoader(rows, len(batches[0]), collate_fn=PaddedBatch)


def trained(case, place, train=TRAIN, valid=VALID, prepare=lambda brain: brain):
    random.seed(0), torch.manual_seed(0)
    model = Whole(case) if place == "module" else Parts()
    hparams, options = {"place": place, "case": case}, {"device": "cpu"}
    brain = Recipe({"model": model}, partial(torch.optim.SGD, lr=0.1), hparams, options)
    brain.losses, brain.calls = [], []
    prepare(brain).fit([1], loader(train), loader(valid), progressbar=False)
    weights = getattr(model, "w", model).state_dict()
    return {"losses": torch.tensor(brain.losses), "calls": brain.calls, **weights}


if __name__ == "__main__":
    torch.save(trained(CASES[sys.argv[3]], sys.argv[2]), sys.argv[1])

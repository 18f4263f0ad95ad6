"""What the scripts in this folder share. Nothing here knows of robust_sb.

A script is a function, run as `python FILE.py NAME` in an empty folder. With KILL=VALID:3 in the
environment, the process kills itself in the third epoch's validation.
"""

import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import speechbrain as sb
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.nnet.CNN import Conv1d
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

TRAIN, VALID, TEST = sb.Stage.TRAIN, sb.Stage.VALID, sb.Stage.TEST
PAIRS = {"batch_size": 2}
ERRORS = {1: 5.0, 2: 1.0, 3: 4.0, 4: 3.0, 5: 6.0}  # The best epoch is neither first nor last.


def start(scripts):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    scripts[sys.argv[1]]()


def data(count=4, **items):
    def wave(size):
        return torch.arange(size).mul(size / 7).sin()

    rows = {f"u{i}": {"size": 8 + i, "duration": (8 + i) / 100} for i in range(count)}
    items = {"sig": wave} | items
    pipelines = [{"func": f, "takes": "size", "provides": key} for key, f in items.items()]
    return DynamicItemDataset(rows, pipelines, ["id", *items])


def network(*layers):
    first = Conv1d(2, 3, input_shape=(1, 8, 1))
    return torch.nn.Sequential(first, *layers, torch.nn.Linear(2, 1))


def note(name, *words):
    with Path(name).open("a", encoding="utf-8") as file:
        print(*words, file=file)


class Recipe(sb.Brain):
    """It saves the best and the latest epoch. Each hook has a shorter name for scripts to use."""

    def compute_forward(self, batch, stage):
        self.die_if_asked(stage)
        return self.modules.model(self.inputs(batch, stage).unsqueeze(-1))

    def die_if_asked(self, stage):
        place = stage.name if stage == TEST else f"{stage.name}:{self.epoch}"
        if os.environ.get("KILL") == place and self.step >= 2:
            os.kill(os.getpid(), signal.SIGKILL)

    @property
    def epoch(self):
        return self.hparams.epoch_counter.current

    def inputs(self, batch, stage):
        return batch.sig.data

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - 1).square().mean()

    def on_stage_end(self, stage, loss, epoch=None):
        if stage == TRAIN:
            self.train_loss = loss
            self.trained(loss, epoch)
        elif stage == VALID:
            note("train_log.txt", epoch, self.train_loss, loss)
            self.validated({"loss": loss, "error": ERRORS[epoch]}, epoch)
        else:
            note("test_log.txt", self.epoch, loss)

    def trained(self, loss, epoch):
        pass

    def validated(self, meta, epoch):
        self.checkpointer.save_and_keep_only(meta=meta, min_keys=["error"])


def build(kind=Recipe, model=None, epochs=3, saved=None, hparams=None, folder="save", **run_opts):
    """`saved` are further recoverables, which are also in `hparams`."""
    model = network() if model is None else model
    counter = EpochCounter(epochs) if isinstance(epochs, int) else epochs
    parts = {"epoch_counter": counter, **(saved or {})}
    optimizer = run_opts.pop("optimizer", partial(torch.optim.SGD, lr=0.05, momentum=0.5))
    checkpointer = folder and Checkpointer(folder, {"model": model, **parts})
    options = {"device": "cpu", "noprogressbar": True, **run_opts}
    return kind({"model": model}, optimizer, parts | (hparams or {}), options, checkpointer)


def fit(brain, train=None, valid=None, **options):
    train, valid = (data() if part is None else part for part in (train, valid))
    return brain.fit(brain.hparams.epoch_counter, train, valid, None, PAIRS | options, dict(PAIRS))


def finish(brain, test=None, name="final.pt", **keys):
    loss = brain.evaluate(data() if test is None else test, test_loader_kwargs=dict(PAIRS), **keys)
    torch.save({"loss": loss, **brain.modules.state_dict()}, name)


def train_and_test(*args, **kwargs):
    brain = build(*args, **kwargs)
    fit(brain)
    finish(brain, min_key="error")

import logging
import os
import sys
import traceback
from collections import UserList
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import speechbrain as sb

from tests.recipes.support import Stop, write_corpus


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def watch(monkeypatch):
    """Records the (epoch, step) of each training batch, and stops the run at `watch.stop_at`."""
    from brain import ASR

    watch = SimpleNamespace(stop_at=None, trained=UserList())  # A resume would refill a list.

    def is_preflight():
        return any(
            frame.f_code.co_name == "try_worst_batches" for frame, _ in traceback.walk_stack(None)
        )

    def visit(brain, stage):
        place = (brain.hparams.epoch_counter.current, brain.step)
        if (stage, *place) == watch.stop_at:
            watch.stop_at = None
            watch.trained.clear()
            raise Stop(brain.checkpointer.find_checkpoint())
        return place

    def fit_batch(self, batch):
        if not is_preflight():
            watch.trained.append(visit(self, sb.Stage.TRAIN))
        return sb.Brain.fit_batch(self, batch)

    def evaluate_batch(self, batch, stage):
        if not is_preflight():
            visit(self, stage)
        return sb.Brain.evaluate_batch(self, batch, stage)

    monkeypatch.setattr(ASR, "fit_batch", fit_batch)
    monkeypatch.setattr(ASR, "evaluate_batch", evaluate_batch)
    return watch


@contextmanager
def containing(folder):
    """Undo what SpeechBrain's experiment set-up does to the process, and skip its `pip freeze`."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.chdir(folder)
        patch.setattr(sys, "excepthook", sys.excepthook)
        patch.setattr("speechbrain.utils.logger.get_environment_description", lambda: "")
        yield
    for handler in set(root.handlers) - set(handlers):
        handler.close()
    root.handlers[:] = handlers
    root.setLevel(level)


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with containing(tmp_path):
        yield

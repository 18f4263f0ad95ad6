import signal
import subprocess
import sys

import pytest
import speechbrain as sb
import torch

from tests.recipes.support import RECIPE, arguments, log, run, scored_ids, weights

STEADY = {"dropout": 0.0, "augment": False, "ckpt_interval_minutes": 0, "ckpt_interval_steps": 1}
SAMPLERS = pytest.mark.parametrize("dynamic", [False, True])

KILLED_RUN = """
import os, signal, sys
import speechbrain as sb
import train

def fit_batch(self, batch):
    if (self.hparams.epoch_counter.current, self.step) == (2, 2):
        os.kill(os.getpid(), signal.SIGKILL)
    return sb.Brain.fit_batch(self, batch)

train.ASR.fit_batch = fit_batch
train.main(sys.argv[1:])
"""


class Stop(Exception):
    pass


@pytest.fixture
def watch(monkeypatch):
    """Records the (epoch, step) of each training batch, and stops the run at `watch.stop_at`."""
    from brain import ASR

    compute_forward = ASR.compute_forward

    def watched(self, batch, stage):
        place = (self.hparams.epoch_counter.current, self.step)
        if (stage, *place) == watched.stop_at:
            watched.stop_at = None
            watched.trained.clear()
            raise Stop(self.checkpointer.find_checkpoint())
        if stage == sb.Stage.TRAIN and place[0] > 0:  # Epoch 0 is preflight.
            watched.trained.append(place)
        return compute_forward(self, batch, stage)

    watched.stop_at, watched.trained = None, []
    monkeypatch.setattr(ASR, "compute_forward", watched)
    return watched


def assert_ends_as_an_uninterrupted_run(corpus, output, **settings):
    whole = output.with_name("whole")
    run(corpus, whole, **settings)
    last = [max(folder.glob("save/CKPT*")) / "model.ckpt" for folder in (output, whole)]
    torch.testing.assert_close(*map(torch.load, last), rtol=0, atol=0)
    torch.testing.assert_close(weights(output), weights(whole), rtol=0, atol=0)
    assert log(output, "wer_test.txt") == log(whole, "wer_test.txt")
    assert len(scored_ids(output)) == 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_process_killed_in_mid_epoch_resumes_at_its_batch(corpus, output, watch, monkeypatch):
    settings = STEADY | {"dynamic_batching": False}
    monkeypatch.setenv("PYTHONPATH", str(RECIPE), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    command = [sys.executable, "-c", KILLED_RUN, *arguments(corpus, output, **settings)]
    assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    run(corpus, output, **settings)
    assert watch.trained == [(2, 2), (2, 3)]
    assert_ends_as_an_uninterrupted_run(corpus, output, **settings)


def test_dynamic_batches_from_a_loader_worker_resume_in_mid_epoch(corpus, output, watch):
    settings = STEADY | {"dynamic_batching": True, "num_workers": 1, "preflight": False}
    watch.stop_at = (sb.Stage.TRAIN, 2, 2)
    with pytest.raises(Stop):
        run(corpus, output, **settings)
    run(corpus, output, **settings)
    assert watch.trained == [(2, 2), (2, 3)]
    assert_ends_as_an_uninterrupted_run(corpus, output, **settings)


@SAMPLERS
def test_a_failed_validation_is_retried_without_training_again(corpus, output, watch, dynamic):
    settings = STEADY | {"dynamic_batching": dynamic, "ckpt_interval_steps": 0}
    watch.stop_at = (sb.Stage.VALID, 1, 2)
    with pytest.raises(Stop):
        run(corpus, output, **settings)
    run(corpus, output, **settings)
    assert watch.trained == [(2, 1), (2, 2), (2, 3)]
    assert_ends_as_an_uninterrupted_run(corpus, output, **settings)
    assert log(output, "train_log.txt") == log(output.with_name("whole"), "train_log.txt")


@SAMPLERS
def test_a_checkpoint_cut_short_gives_way_to_the_last_whole_one(corpus, output, watch, dynamic):
    settings = STEADY | {"dynamic_batching": dynamic}
    watch.stop_at = (sb.Stage.TRAIN, 2, 3)
    with pytest.raises(Stop) as stop:
        run(corpus, output, **settings)
    newest = stop.value.args[0]
    newest.paramfiles["model"].write_bytes(newest.paramfiles["model"].read_bytes()[:1000])
    run(corpus, output, **settings)
    assert f"Skipping {newest.path}" in log(output)
    assert watch.trained == [(2, 1), (2, 2), (2, 3)]
    assert_ends_as_an_uninterrupted_run(corpus, output, **settings)


def test_a_finished_run_is_only_tested_again(corpus, output, watch):
    results = run(corpus, output).results
    watch.trained.clear()
    assert run(corpus, output).results == results
    assert watch.trained == []


def test_another_training_threshold_is_refused_with_the_reason(corpus, output):
    run(corpus, output, number_of_epochs=1)
    with pytest.raises(ValueError, match=r"min_length was 0\.0 and is 0\.8"):
        run(corpus, output, min_train_duration=0.8)

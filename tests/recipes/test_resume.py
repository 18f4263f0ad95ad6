import shutil
import signal
import subprocess
import sys

import pytest
import speechbrain as sb
import torch

from robust_sb.utils.checkpoints import CheckpointError
from tests.recipes.support import RECIPE, STEADY, Stop, arguments, log, run, scored_ids, weights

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

pytestmark = pytest.mark.slow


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


def test_test_only_scores_the_best_checkpoint_and_trains_nothing(corpus, output, watch):
    import train

    results = run(corpus, output, number_of_epochs=1).results
    assert train.main([*arguments(corpus, output), "--test_only"]).results == results
    assert watch.trained == [(1, 1), (1, 2), (1, 3)]


def test_units_can_change_until_there_is_a_checkpoint(corpus, output):
    with pytest.raises(ValueError, match="drops all"):
        run(corpus, output, min_valid_duration=9, token_type="unigram")
    tokenizer = run(corpus, output, number_of_epochs=1).hparams.tokenizer
    assert tokenizer.encode("go no", out_type=str) == list("go▁no")
    with pytest.raises(FileNotFoundError, match="trained on other units"):
        run(corpus, output, token_type="bpe")


def test_another_training_threshold_is_refused_with_the_reason(corpus, output):
    run(corpus, output, number_of_epochs=1)
    with pytest.raises(ValueError, match=r"min_length was 0\.0 and is 0\.8"):
        run(corpus, output, min_train_duration=0.8)


def exported(output):
    return {file.name: file.read_bytes() for file in (output / "pretrained").iterdir()}


def test_a_finished_run_without_its_optimizer_is_tested_and_never_trained_over(
    corpus, output, watch
):
    import train

    results, before = run(corpus, output).results, exported(output)
    watch.trained.clear()
    for file in output.glob("save/*/optimizer.ckpt"):
        file.unlink()
    with pytest.raises(CheckpointError, match=r"optimizer\.ckpt.*--test_only"):
        run(corpus, output)
    assert train.main([*arguments(corpus, output), "--test_only"]).results == results
    assert watch.trained == [] and exported(output) == before


def test_an_export_is_replaced_by_its_own_run_only(corpus, output, tmp_path, watch):
    import train

    other, brief = tmp_path / "other", {"number_of_epochs": 1, "preflight": False}
    run(corpus, output, **brief), run(corpus, other, seed=2, **brief)
    before = exported(output)
    with pytest.raises(FileExistsError, match="--pretrained_folder"):
        run(corpus, other, seed=2, pretrained_folder=output / "pretrained", **brief)
    with pytest.raises(ValueError, match="sample_rate was 8000 and is 16000"):
        run(corpus, output, sample_rate=16000, **brief)
    train.main([*arguments(corpus, output, lr=0.1, **brief), "--debug"])
    shutil.rmtree(output / "save")
    watch.trained.clear()
    with pytest.raises(FileExistsError, match="Move that folder away"):
        run(corpus, output)
    assert watch.trained == [] and exported(output) == before


def test_an_export_follows_the_best_checkpoint_and_outlives_it(corpus, output, monkeypatch):
    from brain import ASR

    score, rates = ASR._score, {1: 50.0, 2: 10.0}

    def improving(self, loss):
        return score(self, loss) | {"WER": rates[self.hparams.epoch_counter.current]}

    monkeypatch.setattr(ASR, "_score", improving)
    run(corpus, output, number_of_epochs=1)
    (output / "pretrained" / "origin.json").unlink()  # As the first release's recipe leaves it.
    best = run(corpus, output).checkpointer.find_checkpoint(min_key="WER").paramfiles["model"]
    torch.testing.assert_close(weights(output), torch.load(best), rtol=0, atol=0)
    before = exported(output)
    best.write_bytes(bytes(best.stat().st_size))
    run(corpus, output, number_of_epochs=1, preflight=False)
    assert exported(output) == before and "is kept as it is" in log(output)
    (output / "pretrained" / "origin.json").unlink()
    run(corpus, output, number_of_epochs=1, preflight=False)
    assert exported(output)["model.ckpt"] == before["model.ckpt"]


def test_a_cut_tokenizer_is_named_with_a_remedy_that_works(corpus, output):
    from tokenizer import load_tokenizer

    results = run(corpus, output, number_of_epochs=1).results
    (path,) = output.glob("save/*.model")
    whole = path.read_bytes()
    for cut in [bytes(len(whole)), *(whole[:size] for size in range(len(whole)))]:
        path.write_bytes(cut)
        with pytest.raises(ValueError, match="cut short"):
            load_tokenizer(path)
    with pytest.raises(ValueError, match=r"char_10\.model is cut short.*tokenizer\.ckpt"):
        run(corpus, output, number_of_epochs=1)
    shutil.copyfile(output / "pretrained" / "tokenizer.ckpt", path)
    assert run(corpus, output, number_of_epochs=1).results == results

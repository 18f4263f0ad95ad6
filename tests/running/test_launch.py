"""`robust-sb run` where a run is stopped, changed or short of room."""

import errno
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.running.forks import KILLED, PYTHON, RUN, files_in, launch, launch_two, scripts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

SCRIPTS = scripts("as_recipes.py", "as_people.py", "in_trouble.py")


def start(name, folder, words=RUN, **environment):
    return launch(words, SCRIPTS[name], name, folder, **environment)


def lines(file):
    return file.read_text(encoding="utf-8").splitlines()


def test_a_kill_in_validation_trains_no_batch_twice(tmp_path, capfd):
    assert start("lists_its_batches", tmp_path, KILL="VALID:1") == KILLED
    assert start("lists_its_batches", tmp_path) == 0
    assert [line[0] for line in lines(tmp_path / "trained.txt")] == list("111222")
    assert "Epoch 1 is trained already" in capfd.readouterr().err


def test_python_resumes_what_was_killed_under_run_as_it_would_its_own(tmp_path):
    for folder, words in ("python", PYTHON), ("run", RUN):
        start("summarises_a_training_metric", tmp_path / folder, words, KILL="VALID:2")
        assert start("summarises_a_training_metric", tmp_path / folder, PYTHON) == 0
    shutil.rmtree(tmp_path / "run" / "save" / ".robust_sb")
    assert files_in(tmp_path / "run") == files_in(tmp_path / "python")


def test_state_that_cannot_be_stored_is_named_and_costs_the_epoch(tmp_path, capfd):
    start("keeps_a_lambda_from_training", tmp_path, KILL="VALID:1")
    assert start("keeps_a_lambda_from_training", tmp_path) == 0
    said = capfd.readouterr().err
    assert "training set brain.describe" in said and "trains that epoch again" in said


def test_a_smaller_batch_goes_on_from_the_weights_with_the_epochs_data_again(tmp_path, capfd):
    assert start("lists_its_batches", tmp_path, STEPS="1", KILL="TRAIN:2") == KILLED
    assert start("lists_its_batches", tmp_path, BATCH="1") == 0
    assert lines(tmp_path / "trained.txt")[3:] == ["2 u0 u1", *(f"2 u{i}" for i in range(6))]
    assert "batch_size was 2 and is 1" in capfd.readouterr().err


def test_a_kill_in_the_recipes_first_save_costs_no_epoch(tmp_path):
    assert start("dies_in_its_first_save", tmp_path / "killed", KILL="SAVE") == KILLED
    assert start("dies_in_its_first_save", tmp_path / "killed") == 0
    start("dies_in_its_first_save", tmp_path / "whole", PYTHON)
    for name in "trained.txt", "final.pt":
        assert files_in(tmp_path / "killed")[name] == files_in(tmp_path / "whole")[name]


@pytest.mark.parametrize("when", ["as it saves", "afterwards"])
def test_no_room_for_the_private_checkpoint_is_a_warning(tmp_path, monkeypatch, capfd, when):
    def save(value, path, plain_save=torch.save):
        if ".robust_sb" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        plain_save(value, path)

    start("is_ordinary", tmp_path / "python", PYTHON)
    if when == "afterwards":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    else:
        monkeypatch.setattr(torch, "save", save)
    assert start("is_ordinary", tmp_path / "run") == 0
    assert files_in(tmp_path / "run") == files_in(tmp_path / "python")
    assert capfd.readouterr().err.count("Could not save before validation") == 1


@pytest.mark.parametrize(("words", "expected"), [("run", "True"), (RUN, "False")])
def test_stocks_arithmetic_can_be_asked_for_by_name(tmp_path, words, expected):
    assert start("is_length_aware_by_its_classes", tmp_path, words) == 0
    assert set(lines(tmp_path / "aware.txt")) == {expected}


@pytest.mark.parametrize(
    "name",
    [
        "sets_the_learning_rate_when_a_stage_starts",
        "needs_in_validation_what_training_set",
        "needs_workers",
        "wraps_its_loader",
        "streams_its_data_once",
        "overrides_fit_and_evaluate_with_other_arguments",
        "averages_then_keeps_only_the_average",
        "is_adversarial",
        "fits_within_an_epoch",
        "saves_by_steps_from_its_own_hook",
    ],
)
def test_a_dry_run_passes_a_good_script_and_leaves_its_results_alone(name, tmp_path, capfd):
    start(name, tmp_path, PYTHON, KILL="TEST")
    before = files_in(tmp_path)
    assert start(name, tmp_path, "run --dry-run") == 0
    assert "ran (TRAIN, VALID, TEST)" in capfd.readouterr().err
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("words", ["run --dry-run", f"{RUN} --preflight"])
def test_a_trial_takes_nothing_back_that_a_step_wrote(words, tmp_path, capfd):
    assert start("appends_hypotheses_to_a_file", tmp_path, words) == 0
    assert lines(tmp_path / "hypotheses.txt")[0].startswith("VALID")
    assert ("no output_folder to copy" in capfd.readouterr().err) == ("dry" in words)


def test_a_checkpoint_of_pythons_that_a_kill_cut_short_is_passed_over(tmp_path, capfd):
    assert start("lists_its_batches", tmp_path, PYTHON, KILL="TRAIN:2") == KILLED
    (whole,) = (tmp_path / "save").glob("CKPT*")
    cut = shutil.copytree(whole, whole.with_name("CKPT+later"))
    (cut / "CKPT.yaml").write_text("end-of-epoch: true\nunixtime: 9000000000\n")
    (cut / "epoch_counter.ckpt").unlink()
    assert start("lists_its_batches", tmp_path) == 0
    assert [line[0] for line in lines(tmp_path / "trained.txt")][-4:] == list("2222")
    assert "cut short before epoch_counter.ckpt" in capfd.readouterr().err and cut.exists()


def test_a_dry_run_names_the_shortest_utterance_in_whatever_batch(tmp_path, capfd):
    assert start("crops_at_random", tmp_path, "run --dry-run") == 1
    assert "the split's shortest: 'u0'" in capfd.readouterr().err


def test_a_dry_run_stops_a_loop_of_the_scripts_own(tmp_path, capfd):
    assert start("has_a_plain_loop", tmp_path, "run --dry-run") == 2
    assert "no batch was tried" in capfd.readouterr().err
    assert not (tmp_path / "trained.txt").exists()


@pytest.mark.parametrize(
    "name",
    [
        "draws_from_global_generators_and_its_own",
        "streams_its_data_once",
        "keeps_its_history_in_a_global",
        "warms_up_and_accumulates_gradients",
        "has_two_optimisers",
        "keeps_a_moving_average_with_hooks_of_its_own",
    ],
)
def test_a_run_after_preflight_is_the_run_without_it(name, tmp_path):
    start(name, tmp_path / "python", PYTHON)
    assert start(name, tmp_path / "run", f"{RUN} --preflight") == 0
    assert files_in(tmp_path / "run") == files_in(tmp_path / "python")


def test_each_of_two_processes_gets_its_own_epoch_back(tmp_path):
    name = "runs_in_two_processes"
    for folder, words, kills in ("python", PYTHON, [""]), ("run", RUN, ["VALID:2", ""]):
        statuses = [
            launch_two(words, SCRIPTS[name], name, tmp_path / folder, KILL=k) for k in kills
        ]
        assert statuses[-1] == [0, 0] and all(KILLED in pair for pair in statuses[:-1])
    ours, theirs = files_in(tmp_path / "run"), files_in(tmp_path / "python")
    assert sorted(ours["trained.txt"].split("\n")) == sorted(theirs["trained.txt"].split("\n"))
    assert ours["rank0.pt"] == ours["rank1.pt"] == theirs["rank0.pt"]
    for file in "seen0.txt", "seen1.txt":
        assert ours[file].splitlines()[-1] == theirs[file].splitlines()[-1]

"""With stock's arithmetic, a script leaves under `robust-sb run` what it leaves under `python`."""

import sys

import pytest

from tests.running.forks import KILLED, PYTHON, RUN, files_in, launch, scripts

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs fork")]

SCRIPTS = scripts("as_recipes.py", "as_people.py")
KILLS = ["TRAIN:2", "VALID:3", "TEST", ""]
# A kill in validation costs nothing, so the oracle is `python` with the other kills only. For these
# scripts it is `python` with every kill.
AS_IF_KILLED = {
    "appends_hypotheses_to_a_file",  # It shows that the validation was begun twice.
    "saves_after_training_too",  # Its own checkpoint is the later one.
    # These fall back on stock's resume.
    "ends_training_with_an_exception",
    "keeps_a_lambda_from_training",
    "has_no_checkpointer",
    # These have no third validation.
    "has_no_validation",
    "has_a_loop_of_its_own",
    "needs_workers",
    "streams_its_data_once",
}


def outcome(words, name, folder, kills):
    statuses = [launch(words, SCRIPTS[name], name, folder, KILL=kill) for kill in kills]
    return statuses, files_in(folder)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_whole_run_leaves_the_same(name, tmp_path):
    expected = outcome(PYTHON, name, tmp_path / "python", [""])
    assert expected[0] == [3 if name.startswith("exits") else 0] and expected[1]
    assert outcome(RUN, name, tmp_path / "run", [""]) == expected


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_that_is_killed_in_each_stage_leaves_the_same(name, tmp_path):
    kills = [kill for kill in KILLS if name in AS_IF_KILLED or "VALID" not in kill]
    expected_statuses, expected = outcome(PYTHON, name, tmp_path / "python", kills)
    statuses, files = outcome(RUN, name, tmp_path / "run", KILLS)
    assert KILLED in statuses and statuses[-1] == expected_statuses[-1] != 1
    assert files == expected

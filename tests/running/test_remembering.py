"""A run remembers its policy, whichever way it is started again."""

import json
import shutil

import pytest

from robust_sb.swap.policy import RECORD
from tests.cli.support import LONG, command, edited, plain_python, results
from tests.recipes.conftest import contained  # noqa: F401

AWARE, STOCK = "length-aware, fallback zeros", "SpeechBrain's arithmetic, fallback zeros"
ODD = "length-aware, fallback replicate, clips extended to 0.3 s"
FIRST = {
    "python": STOCK,
    "run": AWARE,
    "run --no-length-aware": STOCK,
    "run --fallback replicate --silence 0.3": ODD,
}
SETTINGS = {"valid_samples": LONG, "batch_size": 4}


def start(words, output, capsys, **overrides):
    """The policy that it prints, with the rest of that line."""
    capsys.readouterr()
    try:
        if words == "python":
            return plain_python(output, **SETTINGS | overrides)
        assert command(words, output, **SETTINGS | overrides) == 0
    except SystemExit as stop:
        assert stop.code == overrides["exit_status"]
    lines = [line for line in capsys.readouterr().err.splitlines() if "Policy: " in line]
    return lines[0].partition("Policy: ")[2] if words != "python" and len(lines) == 1 else lines


def records(output):
    files = [folder / RECORD for folder in sorted(output.glob("save/CKPT*"))]
    return [json.loads(file.read_bytes()) if file.exists() else None for file in files]


@pytest.mark.parametrize("first", FIRST)
def test_a_test_and_a_resume_with_no_flag_have_the_runs_own_policy(first, tmp_path, capsys):
    settings = {"train_loader": "{batch_size: 4}"}
    start(first, tmp_path / "whole", capsys, number_of_epochs=2, **settings)
    start(first, output := tmp_path / "stopped", capsys, **settings)
    said = start("run", output, capsys, number_of_epochs=2, **settings)
    assert said.startswith(FIRST[first]) and records(output)[-1] == records(tmp_path / "whole")[-1]
    assert ("robust-sb compare" in said) == (FIRST[first] == STOCK) == (not any(records(output)))
    assert f"Policy: {said}" in (output / "log.txt").read_text(encoding="utf-8")
    shutil.copytree(tmp_path / "whole", tmp_path / "copy")
    assert start("run", tmp_path / "copy", capsys, test_only=True).startswith(FIRST[first])
    start(first, tmp_path / "whole", capsys, test_only=True)
    assert results(tmp_path / "copy") == results(tmp_path / "whole")


@pytest.mark.parametrize("first", list(FIRST)[1:])
def test_a_stop_in_the_first_validation_keeps_the_policy_too(first, tmp_path, capsys):
    start(first, tmp_path / "whole", capsys)
    start(first, tmp_path / "stopped", capsys, exit_status=3)
    assert records(tmp_path / "stopped") == []
    assert start("run", tmp_path / "stopped", capsys).startswith(FIRST[first])
    assert results(tmp_path / "stopped") == results(tmp_path / "whole")


def test_flags_win_and_are_recorded_only_once_they_have_trained(tmp_path, capsys):
    start("run --fallback replicate --silence 0.3", tmp_path, capsys)
    trained, flags = results(tmp_path), "run --no-length-aware --fallback zeros --silence 0"
    said = start(flags, tmp_path, capsys)  # It only tests, and this recipe saves there too.
    assert said.startswith(f"{STOCK}. Your flags change it") and said.endswith(f"records {ODD}.")
    assert results(tmp_path)[0] != pytest.approx(trained[0], abs=1e-3)
    assert start("run", tmp_path, capsys).startswith(ODD)
    assert results(tmp_path) == trained
    start("run --silence 0", tmp_path, capsys, number_of_epochs=2)
    assert start("run", tmp_path, capsys).startswith("length-aware, fallback replicate. It is")


def test_an_epoch_under_python_makes_it_a_run_of_stocks(tmp_path, capsys):
    start("run", tmp_path, capsys)
    start("python", tmp_path, capsys, number_of_epochs=2)
    assert start("run", tmp_path, capsys, number_of_epochs=2).startswith(STOCK)
    assert start("run --length-aware", tmp_path, capsys, number_of_epochs=3).startswith(AWARE)
    assert start("run", tmp_path, capsys, number_of_epochs=3).startswith(AWARE)


def test_pretrained_weights_and_a_first_checkpoint_leave_a_run_new(tmp_path, capsys):
    start("python", tmp_path / "old", capsys)
    line = "    train, valid = ("
    loading = (
        f"    paths = {{'model': '{next(tmp_path.glob('old/save/*'))}/model.ckpt'}}\n"
        "    weights = sb.utils.parameter_transfer.Pretrainer(\n"
        "        hparams['output_folder'], {'model': hparams['model']}, paths)\n"
        "    weights.collect_files(), weights.load_collected()\n"
    )
    saving = "    hparams['checkpointer'].add_recoverable('optimizer', brain.opt_class(brain.modules.parameters()))\n"  # noqa: E501
    saving += "    hparams['checkpointer'].save_checkpoint()\n"
    fit = "    options = hparams"
    script = edited(tmp_path, line, loading + line, fit, saving + fit)
    said = start("run", tmp_path / "new", capsys, script=script, exit_status=3)
    assert said == f"{AWARE}. This is a new run."
    assert [record["length_aware"] for record in records(tmp_path / "new")] == [True]


def test_a_new_run_leaves_a_layer_that_was_told_otherwise(tmp_path, capsys):
    line = "    train, valid = ("
    told = "    import robust_sb; robust_sb.convert(hparams['CNN'], length_aware=False)\n"
    script = edited(tmp_path, line, told + line)
    assert start("run", tmp_path / "out", capsys, script=script).startswith(STOCK)
    assert start("run", tmp_path / "out", capsys).startswith(f"{STOCK}. It is recorded")


def test_strict_is_refused_where_the_checkpoints_keep_stocks_arithmetic(tmp_path, capsys):
    start("python", tmp_path, capsys)
    assert command("run --strict", tmp_path) == 2
    assert "--strict needs --length-aware" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"length_aware": "yes"}'])
def test_a_record_that_cannot_be_read_is_named_and_nothing_is_lost(text, tmp_path, capsys):
    start("run", tmp_path / "out", capsys)
    for folder in tmp_path.glob("out/save/CKPT*"):
        (folder / RECORD).write_text(text)
    before = shutil.copytree(tmp_path / "out" / "save", tmp_path / "before")
    assert command("run", tmp_path / "out") == 2
    assert f"{RECORD} says how the model was trained" in capsys.readouterr().err
    assert {p.name for p in before.rglob("*")} == {p.name for p in tmp_path.glob("out/save/**/*")}


def test_a_scripts_own_preflight_does_not_hide_the_checkpoints(tmp_path, capsys):
    start("python", tmp_path / "out", capsys)
    fit = "    options = hparams"
    script = edited(
        tmp_path, fit, "    import robust_sb; robust_sb.preflight(brain, train)\n" + fit
    )
    said = start("run", tmp_path / "out", capsys, script=script, number_of_epochs=2)
    assert said.startswith(STOCK)
    start("run", tmp_path / "new", capsys, script=script)
    assert all(record["length_aware"] for record in records(tmp_path / "new"))

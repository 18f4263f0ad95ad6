import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import speechbrain as sb
import torch
from torch.testing import assert_close

import robust_sb
from robust_sb import cli
from tests.cli.support import LONG, SCRIPT, YAML, command, edited, plain_python, recipe, results


def test_the_recipe_that_stock_loses_in_validation_finishes(output, capsys):
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        plain_python(output)
    build, argv = sb.Brain.__init__, sys.argv[:]
    assert command("run", output) == 0
    assert len(results(output)[1]) == 8
    assert "Made robust in Tones: " in capsys.readouterr().err
    assert sb.Brain.__init__ is build and sys.argv == argv


@pytest.mark.parametrize("dynamic", [False, True])
def test_stocks_arithmetic_trains_stocks_weights(tmp_path, dynamic):
    line = "    options = hparams"
    sampler = (
        "    hparams['train_loader'] = {'batch_sampler': sb.dataio.sampler.DynamicBatchSampler("
        "train, 7000, 2, length_func=lambda x: x['length'])}\n"
    )
    script = edited(tmp_path, line, sampler * dynamic + line)
    settings = {"valid_samples": LONG, "number_of_epochs": 2, "script": script}
    plain_python(tmp_path / "stock", **settings)
    assert command("run --no-length-aware", tmp_path / "ours", **settings) == 0
    weights = [torch.load(tmp_path / name / "rank0.pt") for name in ("ours", "stock")]
    assert_close(*weights, rtol=0, atol=1e-4)


def test_length_aware_validation_is_the_same_at_any_batch_size(output, caplog):
    assert command("run --length-aware", output, batch_size=1) == 0
    loss, hyps = results(output)
    assert any(hyps.values())
    assert command("run --length-aware", output, batch_size=8, test_only=True) == 0
    assert results(output) == [pytest.approx(loss, abs=1e-4), hyps]
    assert "no lengths" not in (output / "log.txt").read_text(encoding="utf-8")
    assert command("run --no-length-aware", output, batch_size=8, test_only=True) == 0
    assert results(output)[0] != pytest.approx(loss, abs=1e-2)


def test_the_plain_recipe_goes_on_from_our_checkpoint(output):
    assert command("run --length-aware", output, valid_samples=LONG) == 0
    trained = torch.load(output / "rank0.pt")
    plain_python(output, valid_samples=LONG)
    assert_close(torch.load(next(output.glob("save/CKPT*/model.ckpt"))), trained)


def test_the_exit_status_is_the_recipes_and_a_failed_validation_costs_no_epoch(output):
    with pytest.raises(SystemExit) as exit:
        command("run", output, exit_status=7)
    assert exit.value.code == 7
    trained = torch.load(output / "rank0.pt")
    assert command("run", output) == 0
    assert "Epoch 1 is trained already" in (output / "log.txt").read_text(encoding="utf-8")
    assert_close(torch.load(output / "rank0.pt"), trained, rtol=0, atol=0)


def test_a_dry_run_prints_both_gaps_and_trains_nothing(output, capsys):
    assert command("run --dry-run", output) == 0
    said = capsys.readouterr().err
    stocks, ours = map(float, re.findall(r"(?:arithmetic|length-aware): by (\S+)", said))
    assert "Nothing was trained" in said and stocks > 1e-2 > 1e-4 > ours
    assert not [*output.glob("save/*"), *output.glob("*.pt"), *output.glob("*.json")]


def test_strict_ends_a_run_at_the_line_that_reads_the_padding(tmp_path, output, capsys):
    script = edited(tmp_path, "output(states)", "output(states.flip(1))")
    assert command("run --length-aware --strict", output, script=script) == 1
    assert re.search(
        r"edited\.py:\d+, where `flip`.*leave out --strict", capsys.readouterr().err, re.S
    )
    assert command("run --no-length-aware --strict", output) == 2


def test_preflight_finds_a_search_that_would_first_fail_in_epoch_ten(tmp_path, output, capsys):
    script = edited(tmp_path, "blank_id=0)", "blank_id=0)[len(batch)]")
    assert command("run --preflight", output, script=script, valid_search_interval=10) == 1
    error = capsys.readouterr().err
    assert "VALID, shortest batch" in error and "IndexError" in error and "--preflight" in error
    assert not list(output.rglob("CKPT*"))
    assert command("run", output, script=script, valid_search_interval=10) == 0


def test_preflight_passes_a_recipe_with_steps_of_its_own(tmp_path, output):
    steps = """
    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch.sig, sb.Stage.TRAIN), batch,
            sb.Stage.TRAIN)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def evaluate_batch(self, batch, stage):
        return self.compute_objectives(self.compute_forward(batch.sig, stage), batch, stage)

    def on_stage_start("""
    script = edited(
        tmp_path, "batch.to(self.device).sig", "batch", "\n    def on_stage_start(", steps
    )
    assert command("run --length-aware --preflight", output, script=script) == 0
    assert command("run --length-aware --no-preflight", tmp_path / "direct", script=script) == 0
    assert results(output) == results(tmp_path / "direct")


def test_silence_gives_what_clips_extended_by_hand_give(tmp_path, output):
    assert command("run --length-aware --silence 0.2", output) == 0
    script = edited(tmp_path, "    brain = ", EXTEND + "    brain = ")
    by_hand = shutil.copytree(output, tmp_path / "by hand")
    assert command("run --length-aware", by_hand, script=script, test_only=True) == 0
    assert results(output) == [pytest.approx(results(by_hand)[0]), results(by_hand)[1]]


EXTEND = """    for entry in valid.data.values():
        entry["sig"] = torch.nn.functional.pad(entry["sig"], (0, max(1600 - entry["length"], 0)))
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py", YAML], "There is no script at absent.py"),
        ([YAML], "The recipe's script comes before"),
        ([SCRIPT, "absent.yaml"], "There is no YAML file at absent.yaml"),
        ([SCRIPT, YAML, "--dry-run"], "--dry-run is our option, so it belongs before the script"),
        (["--seed=1", SCRIPT, YAML], "--seed=1 is not our option"),
    ],
)
def test_bad_arguments_are_named(words, message, capsys):
    assert cli.main(["run", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--silence=-1", "--silence=nan", "--fallback=mirror"])
def test_bad_values_are_refused_before_the_script_runs(words, output):
    with pytest.raises(SystemExit) as exit:
        command(f"run {words}", output)
    assert exit.value.code == 2 and not output.exists()


@pytest.mark.parametrize(("words", "status"), [("run", 0), ("run --dry-run", 2), ("compare", 2)])
def test_a_script_that_builds_no_brain_is_told_so(words, status, tmp_path, capsys):
    (tmp_path / "other.py").write_text("import sys\nassert __name__ == '__main__'\nsys.exit()")
    assert cli.main([*words.split(), str(tmp_path / "other.py")]) == status
    assert "without building a speechbrain.Brain" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_under_torchrun_end_with_the_same_weights(output):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    words = recipe(output, distributed_backend="gloo", find_unused_parameters=True)
    env = os.environ | {"PYTHONPATH": str(Path(robust_sb.__file__).parents[1])}
    done = subprocess.run(
        [*torchrun, "-m", "robust_sb", "run", "--length-aware", *words],
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Made robust in Tones") == 1
    assert "no lengths" not in done.stdout + done.stderr
    assert_close(torch.load(output / "rank0.pt"), torch.load(output / "rank1.pt"), rtol=0, atol=0)
    together = results(output)
    assert command("run --length-aware", output, batch_size=1, test_only=True) == 0
    assert results(output) == [pytest.approx(together[0], abs=1e-4), together[1]]


def test_a_dry_run_names_a_middling_row_whose_pipeline_raises(tmp_path, output, capsys):
    line = "    options = hparams"
    fault = """
    class Faulty(type(valid)):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 1 else 1 / 0

    valid.__class__ = Faulty
"""
    script = edited(tmp_path, line, fault + line)
    sizes = "[2000, 2600, 3300]"
    assert command("run --dry-run", output, script=script, valid_samples=sizes, batch_size=1) == 1
    error = capsys.readouterr().err
    assert "'u1'" in error and "ZeroDivisionError" in error and "Traceback" not in error

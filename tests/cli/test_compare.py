import json
import logging
import shlex
import shutil

import pytest
from speechbrain.utils.edit_distance import accumulatable_wer_stats

from robust_sb import cli
from robust_sb.running.compare.metrics import Comparison, Metric, Score, Trial
from robust_sb.running.compare.table import as_text
from robust_sb.swap.policy import Policy
from tests.cli.support import LONG, command, edited, plain_python, results

POLICIES = ("stock", "zeros", "replicate", "length_aware", "silence")


@pytest.fixture
def trained(output):
    plain_python(output, valid_samples=LONG)
    logging.getLogger().handlers.clear()  # As at the end of its process, which closes log.txt.
    return output


def test_no_progress_bar_is_drawn_where_there_is_no_terminal(trained, capsys):
    capsys.readouterr()
    assert command("compare --sample 2", trained) == 0
    assert "\r" not in "".join(capsys.readouterr())


def compare(capsys, folder, words="", **overrides):
    capsys.readouterr()
    assert command(f"compare --json {words}", folder, **overrides) == 0
    report = json.loads(capsys.readouterr().out)
    return report, {(row["policy"], row["batching"]): row for row in report["rows"]}


def wer(hyps):
    references = [[int(name[1:]) % 3 + 1] for name in hyps]
    return accumulatable_wer_stats(references, hyps.values())["WER"]


def files(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


def test_the_scores_are_those_of_the_recipes_own_runs_and_no_file_changes(trained, capsys):
    before = files(trained)
    report, rows = compare(capsys, trained, valid_search_interval=10)
    assert files(trained) == before
    assert list(report) == ["version", "metric", "rows", "best", "recorded"]
    assert (report["version"], report["metric"]) == (1, "WER")
    assert list(rows) == [(p, b) for p in POLICIES for b in ("alone", "sorted", "shuffled")]
    assert [rows["stock", batching]["crashed"] for batching in ("alone", "sorted")] == [2, 2]
    assert not any(row["crashed"] for row in report["rows"][3:])
    assert not any(row["changed"] for row in report["rows"][9:])
    assert rows[report["best"], "alone"]["score"] == min(r["score"] for r in report["rows"][9:])

    hyps = {}
    for words, size, cell in [
        ("", 1, ("zeros", "alone")),
        ("", 2, ("zeros", "sorted")),
        ("--fallback replicate", 1, ("replicate", "alone")),
        ("--length-aware --silence 0.14", 8, ("silence", "shuffled")),
    ]:
        command(f"run {words}", trained, batch_size=size, test_only=True)
        hyps[cell] = results(trained)[1]
        assert rows[cell]["score"] == pytest.approx(wer(hyps[cell]))
    alone, batched = hyps["zeros", "alone"], hyps["zeros", "sorted"]
    assert rows["zeros", "sorted"]["changed"] == sum(alone[n] != batched[n] for n in alone) > 0


def test_the_table_ends_with_a_command_that_runs(trained, tmp_path, capsys):
    capsys.readouterr()
    assert command(f"compare --sample 5 --batch-size 3 --plot {tmp_path}/p.png", trained) == 0
    text = capsys.readouterr().out
    assert "5 validation utterances, in batches of 3" in text
    assert f"Checkpoint: {trained}/save/CKPT" in text
    assert "clips extended to 0.14 s" in text  # Stock's minimum, of 1,120 samples.
    assert "noise" in text and "A recipe may print" not in text
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    program, *words = shlex.split(text.splitlines()[-1])
    assert (program, words[:2]) == ("robust-sb", ["run", "--length-aware"])
    assert cli.main(words) == 0


def test_a_recipe_with_no_metric_is_scored_by_its_loss(trained, tmp_path, capsys):
    script = edited(tmp_path, "self.wer_metric.append(batch.id, hyps, batch.words)", "pass")
    report, rows = compare(capsys, trained, "--batch-size 8", script=script)
    assert report["metric"] == "loss"
    assert (rows["zeros", "sorted"]["changed"], rows["length_aware", "sorted"]["changed"]) == (7, 0)
    command("run --length-aware", trained, test_only=True)
    assert rows["length_aware", "shuffled"]["score"] == pytest.approx(results(trained)[0], abs=1e-4)


def test_a_classification_error_is_given_in_percent(trained, tmp_path, capsys):
    script = edited(
        tmp_path,
        "self.wer_metric.append(batch.id, hyps, batch.words)",
        "self.errors.append(batch.id, log_probs[:, :1], tokens, reduction='batch')",
        "self.wer_metric, self.hyps = sb.utils.metric_stats.ErrorRateStats()",
        "self.errors, self.hyps = sb.utils.metric_stats.MetricStats("
        "sb.nnet.losses.classification_error)",
    )
    report, rows = compare(capsys, trained, script=script)
    assert report["metric"] == "error rate"
    assert rows["zeros", "alone"]["score"] in [100 * wrong / 8 for wrong in range(1, 9)]


def test_a_path_argument_inside_the_output_folder_is_not_written_either(trained, tmp_path, capsys):
    label_file = 'Path(hparams["output_folder"], "labels.txt")'
    script = edited(tmp_path, label_file, 'Path(hparams["exit_status"])')
    before = files(trained)
    compare(capsys, trained, "--sample 2", script=script, exit_status=trained / "labels.txt")
    assert files(trained) == before


def test_a_missing_checkpoint_is_named_and_nothing_is_created(output, capsys):
    assert command("compare", output) == 2
    assert f"There is no checkpoint in {output}/save" in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(("gains", "is_beyond_noise"), [(2, False), (20, True)])
@pytest.mark.parametrize("higher_is_better", [False, True])
def test_a_lead_counts_only_if_many_utterances_share_it(gains, is_beyond_noise, higher_is_better):
    fewer = {str(n): Score(n < 30, 1, None) for n in range(100)}
    more = {str(n): Score(n < 30 + gains, 1, None) for n in range(100)}
    trials = [Trial("length_aware", "alone", more), Trial("silence", "alone", fewer)]
    policies = {trial.policy: Policy(length_aware=True) for trial in trials}
    result = Comparison(Metric("m", "m", True, higher_is_better), trials, policies, 100, 8, "")
    assert result.ranking()[0] == ("length_aware" if higher_is_better else "silence")
    assert result.lead().size == pytest.approx(gains)
    assert (result.lead().low > 0) == is_beyond_noise


def test_a_row_with_crashes_shows_no_score_and_an_average_names_its_checkpoints(
    trained, tmp_path, capsys
):
    method = "    def on_stage_start("
    averaging = (
        "    def on_evaluate_start(self, **keys):\n"
        "        super().on_evaluate_start()\n"
        "        found = self.checkpointer.find_checkpoints(**keys)\n"
        "        mean = sb.utils.checkpoints.average_checkpoints(found, 'model')\n"
        "        self.hparams.model.load_state_dict(mean)\n\n"
    )
    first = next(trained.glob("save/CKPT*"))
    shutil.copytree(first, first.with_name("CKPT+copy"))
    capsys.readouterr()
    assert command("compare", trained, script=edited(tmp_path, method, averaging + method)) == 0
    lines = capsys.readouterr().out.splitlines()
    names = sorted(folder.name for folder in trained.glob("save/CKPT*"))
    assert lines[0].startswith(f"Checkpoint: {len(names)} in {trained}/save, averaged")
    assert lines[0].endswith(", ".join(names)) and lines[1] == "Trained with: not recorded"
    assert ["stock", "alone", "-", "0", "2"] in map(str.split, lines)


def test_the_recorded_policy_is_tried_and_the_advice_overrules_it(output, capsys):
    assert command("run --fallback replicate --silence 0.3", output) == 0
    logging.getLogger().handlers.clear()
    report, rows = compare(capsys, output)
    assert report["recorded"] == "recorded"
    assert rows["recorded", "alone"]["score"] == pytest.approx(wer(results(output)[1]))
    recorded = Policy("replicate", True, 0.3)
    assert recorded.flags(recorded) == ["--length-aware", "--silence", "0.3"]
    flags = Policy("zeros", True).flags(recorded)
    assert command(f"run {' '.join(flags)}", output, test_only=True) == 0
    assert "Policy: length-aware, fallback zeros. Your flags" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--length-aware", "--no-length-aware", "--fallback=zeros"])
def test_a_policy_is_no_option_of_compare(flag, output, capsys):
    assert command(f"compare {flag}", output) == 2
    assert "compare tries every policy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("errors", "effect"), [(38, "more than doubles"), (20, "adds to"), (9, "")]
)
def test_the_advice_says_what_independence_costs(errors, effect):
    def trial(policy, batching, wrong):
        return Trial(policy, batching, {str(i): Score(i < wrong, 1, i < wrong) for i in range(100)})

    trials = [trial("stock", "alone", 38), trial("stock", "shuffled", 15)]
    trials += [trial("length_aware", batching, errors) for batching in ("alone", "shuffled")]
    policies = {"stock": None, "length_aware": Policy("zeros", True)}
    text = as_text(
        Comparison(Metric("WER", "wer", True), trials, policies, 100, 4, ""), ["train.py"]
    )
    assert (f"{effect} the errors: {errors}.00%, against 15.00%" in text) == bool(effect)
    assert ("robust-sb run --length-aware" in text) == (errors < 38)

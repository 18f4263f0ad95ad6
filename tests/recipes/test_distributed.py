import json
import socket
import subprocess
import sys

import pytest

from tests.recipes.support import (
    RECIPE,
    arguments,
    clips,
    complaints,
    log,
    run,
    scored_ids,
    spoilt,
    write_corpus,
)

# Starting the processes is most of the cost, so one launch makes all the runs.
LAUNCHED = """
import json, os, sys
import speechbrain as sb
import torch
import train

init, prepare = train.ddp_init_group, train.prepare

def fit_batch(self, batch):  # On the Brain, where a step that is only tried leaves no trace.
    vars(self).setdefault("TRAIN", []).append(batch.id)
    return sb.Brain.fit_batch(self, batch)

def evaluate_batch(self, batch, stage):
    vars(self)[stage.name] = [*getattr(self, stage.name, []), batch.id]  # The export has a copy.
    return sb.Brain.evaluate_batch(self, batch, stage)

train.ddp_init_group = lambda options: torch.distributed.is_initialized() or init(options)
train.prepare = lambda hparams: seen["prepared"].append(prepare(hparams))
train.ASR.fit_batch, train.ASR.evaluate_batch = fit_batch, evaluate_batch
report = []
for argv in json.loads(sys.argv[1]):
    seen = {"prepared": []}
    brain = train.main(argv)
    seen |= {stage.name: getattr(brain, stage.name, []) for stage in sb.Stage}
    total = sum(weight.sum().item() for weight in brain.modules.parameters())
    report.append({**seen, "results": brain.results, "weights": total})
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(report, file)
torch.distributed.destroy_process_group()
"""


def launch(tmp_path, monkeypatch, *runs):
    """Each run's report from each of two gloo processes on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    monkeypatch.setenv("PYTHONPATH", str(RECIPE), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "launched.py").write_text(LAUNCHED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    address = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    command = [*torchrun, *address, "launched.py", json.dumps(runs)]
    with subprocess.Popen(command) as process:
        try:
            assert process.wait(timeout=300) == 0
        finally:
            process.terminate()  # torchrun then ends its workers.
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return list(zip(*ranks, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_processes_train_in_step_and_score_as_one_does(tmp_path, monkeypatch):
    corpus = write_corpus(
        tmp_path / "corpus", train=clips("train", 0.1, 0.7, 0.8, 0.9, 1, 0.6, 0.5)
    )
    # Filtering leaves three training batches and one validation utterance; then one of each.
    ctc = {"min_train_duration": 0.2, "min_valid_duration": 0.75, "dynamic_batching": False}
    joint = {"yaml": "branchformer_large.yaml", "min_train_duration": 1, "min_valid_duration": 0.75}
    settings = {tmp_path / "ctc": ctc, tmp_path / "joint": joint | {"muon": True}}
    commands = [
        arguments(corpus, output, distributed_backend="gloo", **options)
        for output, options in settings.items()
    ]
    # One utterance a batch: a rank that meets a bad one has nothing left of that batch.
    bad = write_corpus(
        tmp_path / "bad",
        train=clips("train", 0.7, 0.8, 0.9) | {"train_bad": spoilt(0.75)},
        valid=clips("valid", 0.7) | {"valid_bad": spoilt(0.8)},
    )
    singly = {"batch_size": 1, "eval_batch_size": 1, "dynamic_batching": False, "preflight": False}
    commands.append(arguments(bad, tmp_path / "spoilt", distributed_backend="gloo", **singly))
    *reports, (first, second) = launch(tmp_path, monkeypatch, *commands)

    assert len(first["TRAIN"]) == len(second["TRAIN"]) == 4
    assert {name for (name,) in first["TRAIN"] + second["TRAIN"]} == {"train0", "train1", "train2"}
    assert first["weights"] == second["weights"]  # Which NaN would not be.
    assert (first["VALID"], second["VALID"]) == ([["valid0"]] * 2, [])
    assert [log(tmp_path / "spoilt").count(f"'{s}_bad'") for s in ("train", "valid")] == [1, 1]
    assert log(tmp_path / "spoilt", "train_log.txt").count("left out: 1") == 4

    for (output, options), (first, second) in zip(settings.items(), reports, strict=True):
        assert (len(first["prepared"]), len(second["prepared"])) == (1, 0)
        assert len(first["TRAIN"]) == len(second["TRAIN"]) == (4 if options is ctc else 2)
        assert first["weights"] == second["weights"]
        assert (first["VALID"], second["VALID"]) == ([["valid3"]] * 2, [])
        assert first["TEST"] == [["test2", "test1"], ["test0"]]
        assert second["TEST"] == [["test4", "test3"]]
        assert log(output, "train_log.txt").count("valid scored: 1, valid filtered: 3") == 2
        assert complaints(output) == []
        assert scored_ids(output) == [f"test{index}" for index in range(5)]

        with_two = log(output, "wer_test.txt")
        assert run(corpus, output, **options).results == first["results"] == second["results"]
        assert log(output, "wer_test.txt") == with_two

    first_epoch = [name for rank in reports[0] for batch in rank["TRAIN"][:2] for name in batch]
    assert set(first_epoch) == {f"train{index}" for index in range(1, 7)}

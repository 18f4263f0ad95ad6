"""A converted Brain's methods run as often as under python, and on whole batches."""

import threading
import time
from functools import partial

import pytest
import speechbrain as sb
import torch
import torch.distributed as dist
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.nnet.losses import kldiv_loss
from speechbrain.processing.features import InputNormalization
from torch.testing import assert_close
from torch.utils.data import DataLoader

import robust_sb
from tests.processes import in_two_processes
from tests.swap.support import Apply, Residual


def ramp(x):
    return x * torch.linspace(0, 1, x.size(1))[:, None]


class Recipe(sb.Brain):
    def compute_forward(self, batch, stage):
        x = self.hparams.glue(self.modules.first(batch.sig.data))
        return self.hparams.finish(self.modules.second(x).mean(1))

    def compute_objectives(self, predictions, batch, stage):
        self.scores |= dict(zip(batch.id, predictions.sum(1).tolist(), strict=True))
        self.sizes.append(len(batch))
        return predictions.square().mean()


class OwnSteps(Recipe):
    def compute_forward(self, signals, stage, gain):
        return gain * self.hparams.glue(self.modules.first(signals.data)).mean(1)

    def evaluate_batch(self, batch, stage):
        return self.compute_objectives(self.compute_forward(batch.sig, stage, 2), batch, stage)


def same(x):
    return x


def build(kind=Recipe, glue=same, finish=same, first=None, **options):
    torch.manual_seed(0)
    modules = {"first": first or Residual(), "second": Residual()}
    hparams = {"glue": glue, "finish": finish}
    options |= {"device": "cpu", "noprogressbar": True}
    brain = kind(modules, partial(torch.optim.SGD, lr=0.1), hparams, options)
    brain.scores, brain.sizes = {}, []
    return brain


def loader(batch_size, sizes=(9, 4, 7, 6, 6, 6)):
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    rows = [{"id": f"u{i}", "sig": noise(size, 4)} for i, size in enumerate(sizes)]
    return DataLoader(rows, batch_size, collate_fn=PaddedBatch)


def aware(brain, **options):
    return robust_sb.convert(brain, length_aware=True, **options)


@pytest.mark.parametrize("kind", [Recipe, OwnSteps])
def test_scores_are_those_of_single_utterances(kind, caplog):
    stock, brain = build(kind), aware(build(kind))
    assert brain.evaluate(loader(3)) == pytest.approx(stock.evaluate(loader(1)), rel=1e-5)
    assert_close(brain.scores, stock.scores, rtol=1e-4, atol=1e-5)
    assert brain.sizes == [3, 3] and "WARNING" not in caplog.text


@pytest.mark.parametrize("glue", [ramp, lambda x: x.flip(1), lambda x: x + torch.randn_like(x)])
def test_inexact_glue_runs_once_a_batch_and_its_line_is_named_at_most_once(glue, caplog):
    seen = []
    brain = aware(build(glue=lambda x: seen.append(len(x)) or glue(x)))
    brain.fit([1, 2], loader(3), loader(3))
    assert seen == brain.sizes == [3] * 8
    assert caplog.text.count("WARNING") == caplog.text.count("where `flip`") <= 1


def test_stocks_smoothed_kldiv_is_warned_of_at_most_once(caplog):
    class Own(Recipe):
        def compute_objectives(self, predictions, batch, stage):
            x, lens = batch.sig
            scores, targets = self.modules.second(x).log_softmax(2), x.argmax(2).contiguous()
            return kldiv_loss(scores.contiguous(), targets, lens, 0.1, reduction="batchmean")

    aware(build(Own)).fit(range(5), loader(3))
    assert caplog.text.count("WARNING") <= 1


def test_the_files_and_counter_of_another_thread_are_left_alone(tmp_path):
    written, is_over = [], threading.Event()

    def write():
        while not is_over.wait(0.001):
            (tmp_path / f"{len(written)}.txt").write_text("whole")
            with open(tmp_path / "log", "a") as log:
                log.write(".")
            written.append(1)

    def wait_for_a_file(x):
        before = len(written)
        while len(written) == before:
            time.sleep(0.001)
        return x

    brain = aware(build(glue=wait_for_a_file, first=Apply(lambda x: ramp(wait_for_a_file(x)))))
    (thread := threading.Thread(target=write)).start()
    try:
        brain.fit([1], loader(3), loader(3))
    finally:
        is_over.set(), thread.join()
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["whole"] * len(written)
    assert len((tmp_path / "log").read_text()) == len(written) > 8


def test_validation_leaves_a_normaliser_alone_that_is_in_hparams_only(caplog):
    brain, normalise = build(), InputNormalization()
    brain.hparams.normalise = normalise
    brain.hparams.glue = lambda x: x + normalise(x.detach())
    aware(brain).fit([1], loader(3))
    before = normalise.count, normalise.glob_mean.clone()
    brain.evaluate(loader(3))
    assert_close((normalise.count, normalise.glob_mean), before)
    assert normalise.training and "WARNING" not in caplog.text


def test_strict_makes_inexact_glue_an_error():
    with pytest.raises(robust_sb.InexactError, match="`flip`"):
        aware(build(glue=lambda x: x.flip(1)), strict=True).evaluate(loader(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("option", ["jit", "compile"])
@pytest.mark.slow
def test_a_brain_that_scripts_or_compiles_trains_the_same(option, monkeypatch):
    def trained(**options):
        torch.manual_seed(0)
        shape = {"input_shape": (2, 9, 4), "cnn_blocks": 0, "rnn_layers": 1, "rnn_neurons": 2}
        first = CRDNN(**shape, dnn_blocks=1, dnn_neurons=4, dropout=0.0)
        brain = aware(build(first=first, **options))
        brain.fit([1], loader(3), loader(3))
        return brain.scores

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda module, **_: compile(module, backend="eager"))
    keys = {f"{option}_module_keys": ["first", "second"]}
    assert_close(trained(**{option: True}, **keys), trained(), rtol=1e-4, atol=1e-4)


def summed_over_ranks(x):
    dist.all_reduce(total := torch.ones(()))
    return ramp(x) * total


def in_each_process(rank):
    brain = aware(build(first=Apply(summed_over_ranks), glue=ramp, distributed_backend="gloo"))
    brain.fit([1], loader(3), loader(4, [(9, 4, 7, 6, 6, 5, 3, 8), (6, 6, 6, 6, 5, 9, 2)][rank]))
    assert brain.sizes[2:] == [[4, 4], [4, 3]][rank]


def test_ranks_whose_module_talks_may_end_on_batches_of_other_sizes(tmp_path):
    in_two_processes(in_each_process, tmp_path)

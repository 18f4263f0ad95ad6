"""The audit of a Brain's own code, so that no score depends on the batch."""

import re
from functools import partial

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.processing.features import InputNormalization
from torch.testing import assert_close
from torch.utils.data import DataLoader

import robust_sb
from tests.processes import in_two_processes
from tests.swap.support import Residual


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


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ({}, None),
        ({"glue": ramp}, r"in compute_forward, before second \(Residual\)"),
        ({"finish": lambda y: y / y.max()}, "in compute_forward, after its last module"),
        ({"kind": OwnSteps, "glue": ramp}, "in compute_forward, after"),
    ],
)
def test_scores_are_those_of_single_utterances(settings, place, caplog):
    stock, brain = build(**settings), aware(build(**settings))
    assert brain.evaluate(loader(3)) == pytest.approx(stock.evaluate(loader(1)), rel=1e-5)
    assert_close(brain.scores, stock.scores, rtol=1e-4, atol=1e-5)
    assert brain.sizes == ([1] * 6 if place else [3, 3])
    assert caplog.text.count("WARNING") == bool(place)
    assert not place or re.search(f"part {place}.* one utterance at a time", caplog.text)


def test_a_warning_from_the_loss_sends_validation_the_same_way(caplog):
    class Own(Recipe):
        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(
                predictions + batch.sig.data.flip(1)[:, 0], batch, stage
            )

    stock, brain = build(Own), aware(build(Own))
    brain.fit([1], loader(3), loader(3))
    stock.modules.load_state_dict(brain.modules.state_dict())
    stock.evaluate(loader(1))
    assert_close(brain.scores, stock.scores, rtol=1e-4, atol=1e-5)
    assert re.search("one utterance at a time.*`flip`", caplog.text)


def test_validation_leaves_a_normaliser_alone_that_is_in_hparams_only(caplog):
    brain, normalise = build(), InputNormalization()
    brain.hparams.normalise = normalise
    brain.hparams.glue = lambda x: x + normalise(x.detach())
    aware(brain).fit([1], loader(3))
    before = normalise.count, normalise.glob_mean.clone()
    brain.evaluate(loader(3))
    assert_close((normalise.count, normalise.glob_mean), before)
    assert normalise.training and "WARNING" not in caplog.text


def test_strict_makes_that_an_error():
    with pytest.raises(robust_sb.InexactError, match="differs from itself alone"):
        aware(build(glue=ramp), strict=True).evaluate(loader(3))


def test_a_scripts_own_loop_is_told_too(caplog):
    brain = aware(build(glue=ramp))
    brain.modules.eval()
    brain.compute_forward(next(iter(loader(3))), sb.Stage.VALID)
    assert "differs from itself alone" in caplog.text


def test_the_audit_writes_no_file_and_random_code_goes_by_utterance_even_if_strict(
    tmp_path, caplog
):
    def noisy(y):
        with open(tmp_path / "seen.txt", "a") as file:
            file.write(f"{len(y)}")
        return y + torch.randn_like(y)

    aware(build(finish=noisy), strict=True).evaluate(loader(3))
    assert (tmp_path / "seen.txt").read_text() == "1" * 6
    assert "cannot be audited: it draws at random" in caplog.text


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


def in_each_process(rank):
    normalise = InputNormalization()  # It stays in training mode, and so talks to the other rank.
    brain = aware(
        build(
            glue=lambda x: ramp(x + normalise(x.detach(), torch.ones(len(x)))),
            distributed_backend="gloo",
        )
    )
    brain.fit([1], loader(3), loader(3, [(9, 4, 7, 6, 6, 6), (6,) * 6][rank]))
    assert brain.sizes[2:] == [[1] * 6, [3, 3]][rank]


def test_one_rank_may_go_by_utterance_while_the_other_does_not(tmp_path):
    in_two_processes(in_each_process, tmp_path)

import math

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter
from torch.utils.data import DataLoader, IterableDataset

from robust_sb.running.bad_audio import SkipBadAudioMixin, bad_rows, with_rows
from robust_sb.running.resuming import ResumableMixin
from tests.processes import in_two_processes

BATCHES = [[0, 1], [2, 3, 4], [5], [6, 7], [8, 9]]
BAD = {0: math.nan, 1: math.inf, 4: 1e29, 9: -math.inf}
WITHOUT = [[2, 3], [5], [6, 7], [8]]


class Stop(Exception):
    pass


class Recipe(sb.Brain):
    """It has steps of its own, which never call Brain's, and its loss depends on the padding."""

    def loss(self, batch):
        self.hparams.seen.append(batch.id)
        feats = self.modules.norm(batch.sig.data[..., None], batch.sig.lengths)
        return (self.modules.model(feats) - 1).square().mean()

    def fit_batch(self, batch):
        if len(self.hparams.seen) == self.hparams.stop_after:
            raise Stop
        loss = self.loss(batch)
        loss.backward()
        self.optimizers_step()
        return loss.detach()

    def evaluate_batch(self, batch, stage):
        return self.loss(batch)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.losses.append(stage_loss)


def make_data(bad=BAD):
    data = {}
    for index in range(10):
        sig = torch.randn(10 + index, generator=torch.Generator().manual_seed(index))
        sig[3] = bad.get(index, 32768.0 if index == 6 else 0.0)
        data[f"u{index}"] = {"sig": sig}
    return DynamicItemDataset(data, output_keys=["id", "sig"])


def make_brain(mixin=None, folder=None, stop_after=None):
    torch.manual_seed(0)
    modules = {"norm": InputNormalization(), "model": torch.nn.Linear(1, 1)}
    counter = EpochCounter(2)
    brain = Recipe(
        modules,
        lambda parameters: torch.optim.SGD(parameters, 0.01),
        {"seen": [], "losses": [], "counter": counter, "stop_after": stop_after},
        {"device": "cpu", "noprogressbar": True, "ckpt_interval_steps": 1},
        folder and Checkpointer(folder, {**modules, "counter": counter}),
    )
    if mixin:
        brain.__class__ = type("Recipe", (mixin, Recipe), {})
    return brain


def fit_and_test(brain, data, **options):
    brain.fit(brain.hparams.counter, data, data, None, dict(options), dict(options))
    brain.evaluate(data, test_loader_kwargs=dict(options))
    return brain


def state(brain):
    return brain.modules.state_dict(), brain.modules.norm.glob_mean, brain.modules.norm.glob_std


@pytest.mark.parametrize("mixin", [SkipBadAudioMixin, ResumableMixin])
def test_the_run_is_stocks_run_without_those_utterances(mixin, caplog):
    stock = fit_and_test(make_brain(), make_data(), batch_sampler=WITHOUT)
    ours = fit_and_test(make_brain(mixin), make_data(), batch_sampler=BATCHES)
    assert ours.hparams.seen == stock.hparams.seen
    assert ours.hparams.losses == stock.hparams.losses
    torch.testing.assert_close(state(ours), state(stock), rtol=0, atol=0)
    for stage, passes in [("train", 2), ("valid", 2), ("test", 1)]:
        assert list(ours.left_out[sb.Stage[stage.upper()]]) == ["u0", "u1", "u4", "u9"]
        assert caplog.text.count(f"{stage}: leaving out 'u4': in sig, samples reach 1e+29") == 1
        assert caplog.text.count(f"{stage}: left out 4 utterance") == passes


@pytest.mark.parametrize("stop_after", [1, 3, 5])
def test_skipped_batches_do_not_shift_the_place_of_a_resume(tmp_path, stop_after):
    def fit(brain):
        options = {"batch_sampler": [*BATCHES, [0]]}
        brain.fit(brain.hparams.counter, make_data(), train_loader_kwargs=options)
        return brain

    whole, first = fit(make_brain(ResumableMixin)), make_brain(ResumableMixin, tmp_path, stop_after)
    with pytest.raises(Stop):
        fit(first)
    second = fit(make_brain(ResumableMixin, tmp_path))
    assert first.hparams.seen + second.hparams.seen == whole.hparams.seen
    assert first.hparams.losses + second.hparams.losses == whole.hparams.losses


def test_a_training_loader_that_promises_full_batches_still_gives_them():
    options = {"batch_size": 3, "drop_last": True}
    seen = fit_and_test(make_brain(SkipBadAudioMixin), make_data(), **options).hparams.seen
    assert seen[:3] == [["u2", "u2", "u2"], ["u3", "u5", "u3"], ["u6", "u7", "u8"]]
    assert seen[3:6] == [["u2"], ["u3", "u5"], ["u6", "u7", "u8"]]


class Stream(IterableDataset):
    def __iter__(self):
        data = make_data()
        return (PaddedBatch([data[index] for index in batch]) for batch in BATCHES)


def test_among_several_processes_a_skipped_batch_is_replaced_from_a_stream_too(monkeypatch):
    monkeypatch.setattr("robust_sb.running.bad_audio.world_size", lambda: 2)
    brain = make_brain(SkipBadAudioMixin)
    brain.fit([1], DataLoader(Stream(), batch_size=None))
    assert brain.hparams.seen == [[f"u{i}" for i in batch] for batch in [WITHOUT[0], *WITHOUT]]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_split_with_nothing_left_is_an_error(monkeypatch, processes):
    monkeypatch.setattr("robust_sb.running.bad_audio.world_size", lambda: processes)
    brain = make_brain(SkipBadAudioMixin)
    with pytest.raises(ValueError, match=r"train: all 2 utterances.*'u0'.*audio_keys"):
        fit_and_test(brain, make_data(), batch_sampler=BATCHES[:1])
    assert brain.hparams.losses == []


def examples():
    return [
        {
            "id": f"u{size}",
            "stereo": torch.randn(size * 7, 2),
            "pitch": torch.full([size], math.nan if size == 2 else 1.0),
            "tokens": torch.arange(6 - size),
            "speaker": size,
            "words": ["go"] * size,
        }
        for size in (1, 2, 3, 5)
    ]


@pytest.mark.parametrize("rows", [[0], [2, 1], [1, 3, 1]])
def test_selected_rows_are_the_batch_that_stock_collates_from_them(rows):
    items = examples()
    ours, stock = with_rows(PaddedBatch(items), rows), PaddedBatch([items[row] for row in rows])
    assert (len(ours), ours.id, ours.words) == (len(stock), stock.id, stock.words)
    for key in ("stereo", "pitch", "tokens", "speaker"):
        torch.testing.assert_close(ours[key], stock[key], rtol=0, atol=0, equal_nan=True)


def test_padding_other_fields_and_other_devices_are_not_looked_at():
    batch = PaddedBatch(examples())
    batch.stereo.data[0, 7:] = math.nan
    assert bad_rows(batch, ["pitch"]) == {1: "in pitch, 2 of 2 samples are NaN or infinite"}
    assert bad_rows(batch) == bad_rows(batch, ["stereo"]) == {}
    assert bad_rows(batch.to("meta"), ["pitch"]) == {}


@pytest.mark.parametrize(
    ("name", "shape", "is_screened"),
    [
        *((name, [800], True) for name in ("noisy_wav", "s1_sig", "sig_random", "speech", "mix")),
        ("enrol_sig", [20], True),
        ("audio", [800, 2], True),
        ("audio", [2, 800], True),
        *((name, [800], False) for name in ("pitch", "log_energy", "speech_prob", "design")),
        ("sig_pitch", [5], False),
        ("audio_feats", [800, 40], False),
    ],
)
def test_only_waveforms_are_screened(name, shape, is_screened):
    batch = PaddedBatch([{"sig": torch.ones(800), name: torch.full(shape, -math.inf)}])
    assert bool(bad_rows(batch)) == is_screened


class Exchanging(SkipBadAudioMixin, sb.Brain):
    """Each step has an exchange, as in a recipe that averages its loss over the processes."""

    def fit_batch(self, batch):
        return self.evaluate_batch(batch, None)

    def evaluate_batch(self, batch, stage):
        self.hparams.seen.append(*batch.id)
        torch.distributed.all_reduce(self.hparams.steps.fill_(1))
        return batch.sig.data.mean()


def with_only_a_bad_clip_on_one_rank(rank):
    brain = Exchanging({}, None, {"seen": [], "steps": torch.ones(1)}, {"device": "cpu"})
    loader = DataLoader(make_data(), sampler=[[2, 4][rank]], collate_fn=PaddedBatch)
    brain.fit([1], loader, loader, False)
    assert brain.hparams.seen == [["u2", "u2"], ["u2"]][rank]


def test_a_rank_with_only_bad_audio_makes_every_exchange_and_scores_nothing(tmp_path):
    in_two_processes(with_only_a_bad_clip_on_one_rank, tmp_path)

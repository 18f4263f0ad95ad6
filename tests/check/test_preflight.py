import logging
import random

import numpy as np
import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.decoders import S2STransformerBeamSearcher
from speechbrain.lobes.models.convolution import ConvolutionalSpatialGatingUnit
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet.linear import Linear
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

from robust_sb import convert
from robust_sb.check.preflight import SEARCH_STEPS, PreflightError, preflight
from robust_sb.dataio.sampler import DynamicBatchSampler, MinLengthSampler
from robust_sb.nnet import losses
from tests.processes import in_two_processes

LONG = [20, 24, 31, 40, 22, 27]
SHORT = [30, 13, 12, 40]
PAIRS = {"batch_size": 2}


class Recipe(sb.Brain):
    def on_stage_start(self, stage, epoch=None):
        self.scores = []

    def compute_forward(self, batch, stage):
        x, lengths = batch.to(self.device).sig
        x = self.modules.normalize(x, lengths)
        x = x + 0.1 * (random.random() + np.random.rand() + self.hparams.rng.random())
        x = self.modules.norm(self.modules.lazy(x).transpose(1, 2)).transpose(1, 2)
        return self.modules.csgu(x)

    def compute_objectives(self, predictions, batch, stage):
        self.scores.append(batch.id)
        return self.hparams.cost(predictions, batch, stage)


def make_brain(cost=lambda y, batch, stage: y.square().mean(), checkpointer=None, **run_opts):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    modules = {
        "normalize": InputNormalization(),
        "lazy": torch.nn.LazyLinear(4),
        "norm": torch.nn.BatchNorm1d(4),
        "csgu": ConvolutionalSpatialGatingUnit(4, dropout=0.3),
    }
    brain = Recipe({}, torch.optim.Adam, {}, {"device": "cpu", **run_opts}, checkpointer)
    brain.modules.update(modules)  # Brain's constructor cannot count lazy parameters.
    brain.modules.to(brain.device)
    brain.hparams.cost, brain.hparams.rng = cost, np.random.default_rng(0)
    return brain


def make_data(frames, column="duration"):
    rng = random.Random(0)
    data = {f"u{n}": {column: n / 25, "frames": n} for n in frames}
    item = {
        "func": lambda n: torch.randn(n, 4) + rng.random(),
        "takes": "frames",
        "provides": "sig",
    }
    return DynamicItemDataset(data, [item], ["id", "sig"]).filtered_sorted(sort_key="frames")


def failures(brain, *args, **kwargs):
    with pytest.raises(PreflightError) as caught:
        preflight(brain, *args, **kwargs)
    return caught.value


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_reported_crash_is_caught_with_ids_module_and_remedy(precision):
    long, short = make_data(LONG), make_data(SHORT)
    error = failures(make_brain(precision=precision), long, short, short, PAIRS, PAIRS, PAIRS)
    assert [(f.stage, f.batch, f.ids, f.module) for f in error.failures] == [
        ("VALID", "shortest", ("u12", "u13"), "csgu.conv"),
        ("TEST", "shortest", ("u12", "u13"), "csgu.conv"),
    ]
    for text in ["Padding size should be less", "'u12'", "csgu.conv", "robust_sb", "MinLength"]:
        assert text in str(error)


def test_a_brain_that_is_converted_already_is_not_told_to_convert():
    brain = make_brain()
    convert(brain).modules["csgu"] = torch.nn.Sequential(torch.nn.ReflectionPad2d((0, 0, 15, 15)))
    (failure,) = failures(brain, make_data(LONG), make_data(SHORT), None, PAIRS, PAIRS).failures
    assert "--silence" in failure.remedy and "convert" not in failure.remedy


@pytest.mark.parametrize("test_only", [False, True])
def test_a_fresh_global_normaliser_runs_on_the_device_and_stays_fresh(test_only, device):
    brain = make_brain(device=str(device), test_only=test_only)
    brain.modules["lazy"] = torch.nn.Linear(4, 4).to(device)
    before = {name: weight.cpu().clone() for name, weight in brain.modules.state_dict().items()}
    error = failures(brain, make_data(LONG), None, make_data(SHORT), PAIRS, None, PAIRS)
    assert [(f.stage, f.ids, f.module) for f in error.failures] == [
        ("TEST", ("u12", "u13"), "csgu.conv")
    ]
    assert brain.modules.normalize.glob_std.tolist() == InputNormalization().glob_std.tolist()
    torch.testing.assert_close(brain.modules.state_dict(), before, check_device=False)


def test_short_utterances_pass_when_batched_filtered_or_converted():
    short = make_data(SHORT)
    preflight(make_brain(), valid_set=short, valid_loader_kwargs={"batch_size": 4})
    preflight(make_brain(), None, short, None, None, {"sampler": MinLengthSampler(short, 0.6)})
    brain = make_brain()
    convert(brain.modules)
    preflight(brain, valid_set=short)
    assert failures(make_brain(), valid_set=short).failures[0].ids == ("u12",)


@pytest.mark.parametrize(
    "as_given",
    [
        lambda: make_dataloader(make_data(SHORT), **PAIRS),
        lambda: make_dataloader(make_data(SHORT), looped_nominal_epoch=5, **PAIRS),
        lambda: make_dataloader(make_data(SHORT, column="seconds"), **PAIRS),
        lambda: {"clean": make_data(LONG), "other": make_dataloader(make_data(SHORT), **PAIRS)},
    ],
    ids=["loader", "looped", "no durations", "several"],
)
def test_every_form_of_split_is_searched(as_given):
    assert [f.ids for f in failures(make_brain(), test_set=as_given()).failures] == [("u12", "u13")]


def test_the_longest_batch_is_tried():
    def cost(y, batch, stage):
        if y.size(1) == 40:
            raise RuntimeError("CUDA out of memory")
        return y.mean()

    (failure,) = failures(make_brain(cost), make_data(LONG)).failures
    assert (failure.batch, failure.ids) == ("longest", ("u40",))
    assert "batch size" in failure.remedy


def test_the_recipe_is_in_epoch_1_and_only_the_longest_search_is_cut_short():
    def cost(y, batch, stage):
        hyps, *_ = brain.hparams.search(y, torch.ones(1))
        raise ValueError(f"epoch {brain.hparams.epoch_counter.current}, {len(hyps[0])} tokens")

    brain = make_brain(cost)
    decoder, output = TransformerASR(4, 2, 2, 1, 0, 1, 4, causal=False), Linear(4, input_size=2)
    output.w.bias.data[1] = 1e3  # Never ends.
    brain.hparams.epoch_counter = EpochCounter(5)
    brain.hparams.search = S2STransformerBeamSearcher(
        [decoder, output], bos_index=0, eos_index=2, beam_size=2, min_decode_ratio=0,
        max_decode_ratio=1,
    )  # fmt: skip
    shortest, longest = (f.cause.split() for f in failures(brain, None, make_data(LONG)).failures)
    assert shortest[2] == "1," and brain.hparams.epoch_counter.current == 0
    assert int(longest[3]) <= SEARCH_STEPS < 19 <= int(shortest[3])
    assert brain.hparams.search.change_max_decoding_length(0, 40) == (0, 40)


def test_nan_names_the_module_where_it_starts():
    brain = make_brain()
    brain.modules.norm.weight.data.fill_(torch.nan)
    assert failures(brain, valid_set=make_data(LONG)).failures[0].module == "norm"


def test_a_gradient_that_is_not_finite_fails_training_only():
    data, brain = make_data(LONG), make_brain(lambda y, batch, stage: (0 * y).sum().sqrt())
    brain.modules["lazy"] = torch.nn.Linear(4, 4)
    error = failures(brain, data, data)
    assert {f.stage for f in error.failures} == {"TRAIN"}
    assert "gradient" in error.failures[0].cause


@pytest.mark.parametrize("column", ["duration", "seconds"])
def test_a_batch_that_cannot_be_loaded_is_a_failure(column):
    failure = failures(make_brain(), make_data([-1, 20], column)).failures[0]
    assert "could not be loaded" in failure.remedy


def test_no_split_is_an_error():
    with pytest.raises(ValueError, match="at least one"):
        preflight(make_brain())


@pytest.mark.parametrize(
    "options",
    [
        lambda data: {"batch_size": 2, "shuffle": True},
        lambda data: {"batch_size": 2, "sampler": MinLengthSampler(data, 0, shuffle=True)},
        lambda data: {"batch_sampler": DynamicBatchSampler(data, 4, bucket_boundaries=[2])},
        lambda data: {
            "batch_sampler": sb.dataio.sampler.DynamicBatchSampler(data, 4, bucket_boundaries=[2])
        },
    ],
    ids=["shuffle", "MinLengthSampler", "DynamicBatchSampler", "stock DynamicBatchSampler"],
)
def test_the_run_that_follows_is_bit_identical(options, tmp_path):
    def train(with_preflight):
        checkpointer = Checkpointer(tmp_path)
        brain, data = make_brain(checkpointer=checkpointer), make_data(LONG)
        kwargs = options(data)
        if with_preflight:
            failures(brain, data, make_data(SHORT), data, kwargs)
            assert list(checkpointer.recoverables) == ["brain"] and not hasattr(brain, "scores")
            assert all(p.grad is None for p in brain.modules.parameters())
        brain.fit(EpochCounter(2), data, train_loader_kwargs=kwargs, progressbar=False)
        return [*brain.modules.state_dict().values(), brain.modules.normalize.glob_mean]

    for plain, after in zip(train(False), train(True), strict=True):
        assert torch.equal(plain, after)
    assert not list(tmp_path.iterdir())


def test_warnings_and_loss_counts_are_left_for_the_real_run(caplog):
    def cost(y, batch, stage):
        lens = torch.ones(1)
        return losses.ctc_loss(y.log_softmax(-1), torch.ones(1, 50).long(), lens, lens, 0)

    losses.report.reset()
    brain = make_brain(cost)
    convert(brain.modules)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        preflight(brain, valid_set=make_data(SHORT))
        assert not caplog.records and losses.report.ctc_infeasible == 0
        brain.modules.csgu(torch.ones(1, 3, 4))
        assert len(caplog.records) == 1


def test_the_loss_scale_is_restored():
    brain = make_brain(lambda y, batch, stage: y.square().mean() * 1e35)
    brain.scaler = torch.GradScaler("cpu")
    before = brain.scaler.state_dict()
    preflight(brain, make_data(LONG))
    assert brain.scaler.state_dict() == before
    brain.fit(EpochCounter(1), make_data(LONG[:1]), progressbar=False)
    assert brain.scaler.get_scale() < before["scale"]


def in_each_process(rank):
    # Only rank 0 reaches the normaliser, which reduces its statistics across ranks.
    error = failures(make_brain(), make_dataloader(make_data([-1] if rank else LONG)))
    assert [f.ids for f in error.failures] == [("u-1",)]


def test_under_ddp_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    in_two_processes(in_each_process, tmp_path)

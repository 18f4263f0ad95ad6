import copy
import pickle
import random
from functools import partial

import pytest
import speechbrain as sb
import torch
from speechbrain.augment import augmenter, time_domain
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.lobes.features import Fbank
from speechbrain.nnet import CNN, losses
from speechbrain.utils.metric_stats import MetricStats
from torch.testing import assert_close
from torch.utils.data import DataLoader

import robust_sb
from robust_sb.ragged.tensor import plain
from tests.swap.support import Residual, counts_of

SIZES = (4000, 1700, 3300, 2450)


class ASR(sb.Brain):
    def compute_forward(self, batch, stage):
        wavs, lengths = (tensor.to(self.device) for tensor in batch["sig"])
        feats = self.hparams.compute_features(wavs) / 20
        return self.modules.block(self.modules.conv(feats)).log_softmax(-1), lengths

    def compute_objectives(self, predictions, batch, stage):
        tokens, token_lengths = (tensor.to(self.device) for tensor in batch["tokens"])
        return self.hparams.ctc_cost(predictions[0], tokens, predictions[1], token_lengths)


def make_brain(**hparams):
    torch.manual_seed(0)
    modules = {"conv": CNN.Conv1d(4, 5, in_channels=6, stride=2), "block": Residual()}
    hparams |= {
        "compute_features": Fbank(n_mels=6),
        "ctc_cost": partial(losses.ctc_loss, blank_index=0, reduction="sum"),
        "ctc_stats": partial(MetricStats, metric=losses.ctc_loss),
    }
    return ASR(modules, partial(torch.optim.SGD, lr=0.01), hparams, {"device": "cpu"})


def examples():
    return [{"sig": torch.randn(n), "tokens": torch.tensor([1, 2])} for n in SIZES]


def as_dict(rows):
    return {key: PaddedBatch(rows)[key] for key in rows[0]}


@pytest.mark.parametrize("collate", [PaddedBatch, as_dict])
def test_a_training_step_on_a_batch_is_that_of_its_rows_alone(collate, caplog):
    stock, brain, data = make_brain(), make_brain(max_grad_norm=1e9), examples()
    for example in data:
        alone = PaddedBatch([example])
        stock.compute_objectives(stock.compute_forward(alone, None), alone, None).backward()
    torch.optim.SGD(stock.modules.parameters(), lr=0.01).step()

    assert robust_sb.convert(brain, length_aware=True) is brain
    brain.fit([1], DataLoader(data, 4, collate_fn=collate), progressbar=False)
    assert_close(brain.modules.state_dict(), stock.modules.state_dict(), rtol=0, atol=1e-5)
    assert "no lengths" not in caplog.text


def test_what_the_hparams_hold_is_planned_and_converted():
    brain = make_brain()
    changed = robust_sb.plan_conversion(brain).changed
    assert (changed["compute_features"], changed["ctc_cost"]) == ("Fbank", "ctc_loss")
    robust_sb.convert(brain)
    assert type(brain) is ASR
    assert type(brain.hparams.compute_features) is robust_sb.lobes.features.Fbank
    assert brain.hparams.ctc_cost.keywords == {"blank_index": 0, "reduction": "sum"}
    assert brain.hparams.ctc_cost.func is robust_sb.nnet.losses.ctc_loss
    assert brain.hparams.ctc_stats().metric is robust_sb.nnet.losses.ctc_loss
    assert not robust_sb.plan_conversion(brain).changed


def test_an_augmenter_draws_as_before_and_its_output_carries_the_lengths():
    steps = [time_domain.SpeedPerturb(16000, [90, 110]), time_domain.DropChunk(10, 20)]
    stock = augmenter.Augmenter(concat_original=True, min_augmentations=2, augmentations=steps)
    brain = robust_sb.convert(make_brain(augment=copy.deepcopy(stock)), length_aware=True)
    batch = PaddedBatch(examples())
    brain.compute_forward(batch, sb.Stage.TRAIN)
    outputs = []
    for augment, signal in (stock, plain(batch.sig)), (brain.hparams.augment, batch.sig):
        torch.manual_seed(1)
        random.seed(1)
        outputs.append(augment(*signal))
    (wavs, lengths), ours = outputs
    assert_close(plain(ours), (wavs, lengths))
    assert counts_of(ours[0]) == (lengths * wavs.size(1)).round().tolist()


def test_a_converted_brain_keeps_its_name_and_pickles_and_can_be_turned_back():
    brain, batch = robust_sb.convert(make_brain(), length_aware=True), PaddedBatch(examples())
    expected = make_brain().evaluate_batch(batch, sb.Stage.VALID)
    exact = brain.evaluate_batch(copy.copy(batch), sb.Stage.VALID)
    assert type(exact) is torch.Tensor and not exact.allclose(expected)
    assert type(brain).__name__ == "ASR" and isinstance(brain, ASR)
    twin = pickle.loads(pickle.dumps(brain))
    assert_close(twin.evaluate_batch(copy.copy(batch), sb.Stage.VALID), exact)
    robust_sb.convert(brain)
    assert_close(brain.evaluate_batch(copy.copy(batch), sb.Stage.VALID), exact)
    assert_close(
        robust_sb.convert(brain, length_aware=False).evaluate_batch(batch, sb.Stage.VALID), expected
    )

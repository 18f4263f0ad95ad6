import itertools
import logging
from functools import partial

import pytest
import torch
from speechbrain.nnet import losses as stock

from robust_sb import carry
from robust_sb.nnet import losses
from robust_sb.swap.registry import robust_function

REDUCTIONS = ["mean", "batchmean", "batch", "sum", "none"]
TARGETS = torch.tensor([[1, 2, 2, 3], [4, 1, 0, 0], [3, 0, 0, 0]])
LENGTHS = torch.tensor([1.0, 0.5, 0.25])


def ctc(module, log_probs, targets, lengths, **options):
    return module.ctc_loss(log_probs, targets, torch.ones(len(targets)), lengths, 0, **options)


def by_token(name, smoothing, module, log_probs, targets, lengths, **options):
    log_probs = log_probs[:, : targets.size(1)].contiguous()
    return getattr(module, name)(log_probs, targets, lengths, smoothing, **options)


BY_TOKEN = {
    f"{name}-{smoothing}": partial(by_token, name, smoothing)
    for name in ("nll_loss", "kldiv_loss")
    for smoothing in (0.0, 0.1)
}
every_loss = pytest.mark.parametrize("loss", [ctc, *BY_TOKEN.values()], ids=["ctc", *BY_TOKEN])


@pytest.fixture(autouse=True)
def fresh_report():
    losses.report.reset()


def scores(batch=3, time=8):
    logits = torch.randn(batch, time, 5, generator=torch.Generator().manual_seed(0))
    return logits.log_softmax(-1).requires_grad_()


def with_gradient(loss, log_probs):
    return loss, torch.autograd.grad(loss.sum(), log_probs)[0]


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_value_and_gradient_equal_stock(loss, reduction, caplog):
    x = scores()
    ours, theirs = (
        with_gradient(loss(module, x, TARGETS, LENGTHS, reduction=reduction), x)
        for module in (losses, stock)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert losses.report == losses.LossReport()
    assert not caplog.records


@pytest.mark.parametrize("name", ["nll_loss", "kldiv_loss"])
def test_classification_shapes_equal_stock(name):
    x, targets = scores(time=1), torch.tensor([[1], [0], [3]])
    for args in [(x, targets, LENGTHS), (x, targets, None), (x[:, 0], targets[:, 0], None)]:
        assert getattr(losses, name)(*args, 0.1) == getattr(stock, name)(*args, 0.1)


@every_loss
def test_an_empty_target_is_finite_counted_and_harmless_to_its_mates(loss, caplog):
    x, targets, lengths = scores(), TARGETS.clone(), LENGTHS.clone()
    targets[2], lengths[2] = 0, 0
    assert not loss(stock, x, targets, lengths, reduction="batch").isfinite().all()
    value, gradient = with_gradient(loss(losses, x, targets, lengths, reduction="batch"), x)
    mates = with_gradient(loss(stock, x[:2], targets[:2], lengths[:2], reduction="batch"), x)
    torch.testing.assert_close((value[:2], gradient[:2]), (mates[0], mates[1][:2]))
    torch.testing.assert_close(value[2], -x[2, :, 0].sum() * (loss is ctc))
    assert gradient.isfinite().all()
    assert losses.report.empty_targets == 1
    assert "empty target" in caplog.text


def test_nll_with_every_length_zero_is_zero():
    x = scores(time=4)
    assert stock.nll_loss(x, TARGETS, torch.zeros(3)).isnan()
    value, gradient = with_gradient(losses.nll_loss(x, TARGETS, torch.zeros(3)), x)
    assert value == 0
    assert not gradient.any()
    assert losses.report.empty_targets == 3


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("time", "width"), [(8, 0), (0, 0), (8, 2)])
def test_a_batch_of_empty_targets_is_finite(loss, reduction, time, width):
    x, targets = scores(time=time), torch.zeros(3, width, dtype=torch.long)
    results = with_gradient(loss(losses, x, targets, torch.zeros(3), reduction=reduction), x)
    assert all(result.isfinite().all() for result in results)
    assert losses.report.empty_targets == 3


def test_two_frames_for_four_tokens_are_counted_and_warned_of_once(caplog):
    args = (scores(1, 2), torch.tensor([[1, 2, 3, 4]]), torch.ones(1), torch.ones(1), 0)
    assert stock.ctc_loss(*args) == 0
    assert not caplog.records
    assert losses.ctc_loss(*args) == losses.ctc_loss(*args) == 0
    assert losses.report.ctc_infeasible == 2
    (warning,) = (r for r in caplog.records if r.levelno == logging.WARNING)
    assert "2 frames, needs 4" in warning.getMessage()


def test_infeasible_rows_are_those_to_which_torch_gives_infinity():
    cases = list(itertools.product(range(8), range(1, 5), itertools.product([1, 2], repeat=4)))
    frames, tokens, targets = (torch.tensor(column) for column in zip(*cases, strict=True))
    x = scores(len(cases), 7)
    plain = torch.nn.functional.ctc_loss(x.transpose(0, 1), targets, frames, tokens, 0, "none")
    assert torch.equal(losses.ctc_infeasible(x, targets, frames / 7, tokens / 4), plain.isinf())


def test_a_ctc_row_with_no_frames_is_finite_and_counted():
    x, input_lens = scores(), torch.tensor([1.0, 0.0, 1.0])
    value, gradient = with_gradient(losses.ctc_loss(x, TARGETS, input_lens, LENGTHS, 0, "batch"), x)
    assert value[1] == 0
    assert gradient.isfinite().all()
    assert losses.report.ctc_infeasible == 1


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_nan_from_the_model_reaches_the_loss(loss, reduction):
    x = scores().detach()
    x[1, 0] = torch.nan
    assert loss(losses, x, TARGETS, LENGTHS, reduction=reduction).isnan().any()


def test_a_nan_in_an_infeasible_row_reaches_the_loss():
    args = (torch.full((1, 1, 5), torch.nan), TARGETS[:1], torch.ones(1), torch.ones(1), 0)
    assert stock.ctc_loss(*args) == 0
    assert losses.ctc_loss(*args).isnan()


@pytest.mark.parametrize("loss", BY_TOKEN.values(), ids=BY_TOKEN)
def test_a_nan_in_the_padding_is_left_out_and_reported(loss, caplog):
    x = scores().detach()
    expected = loss(stock, x, TARGETS, LENGTHS)
    x[1, 2:] = torch.nan
    assert loss(losses, x, TARGETS, LENGTHS) == expected
    assert losses.report.nan_in_padding == 1
    assert "NaN in a row's padding" in caplog.text


@every_loss
@pytest.mark.parametrize("lengths", [[4, 2, 1], [1, torch.nan, 1], [1, -0.5, 1], [1, 1]])
def test_bad_lengths_are_refused(loss, lengths):
    with pytest.raises(ValueError, match="lengths"):
        loss(losses, scores(), TARGETS, torch.tensor(lengths))


@pytest.mark.parametrize("name", ["get_si_snr_with_pitwrapper", "get_snr_with_pitwrapper"])
def test_a_separation_loss_scores_each_row_on_its_own_samples(name):
    (sources, estimates), theirs = torch.randn(2, 2, 100, 2) + 1, getattr(stock, name)
    ours = robust_function(theirs)
    alone = torch.cat(
        [theirs(sources[:1], estimates[:1]), theirs(sources[1:, :40], estimates[1:, :40])]
    )
    torch.testing.assert_close(ours(carry(sources, [1, 0.4]), estimates), alone)
    assert ours(sources, estimates).equal(theirs(sources, estimates))

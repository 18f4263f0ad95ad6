import pytest
import torch
from speechbrain.processing import features as stock
from speechbrain.utils import distributed
from torch.testing import assert_close

from robust_sb.processing.features import InputNormalization
from tests.processes import in_two_processes

LENGTHS = torch.tensor([1.0, 0.6, 0.3])
either_way = pytest.mark.parametrize("length_aware", [False, True])


@either_way
@pytest.mark.parametrize("norm_type", ["global", "sentence", "batch"])
def test_avoid_padding_norm_keeps_the_padding_as_stock_does(norm_type, length_aware, device):
    if not hasattr(stock.InputNormalization(), "avoid_padding_norm"):
        pytest.skip("Stock has no such option.")
    options, x = {"norm_type": norm_type, "avoid_padding_norm": True}, torch.randn(3, 10, 4) + 5
    y = InputNormalization(**options, length_aware=length_aware)(x.to(device), LENGTHS).cpu()
    assert_close(y[2, 3:], x[2, 3:])
    assert_close(y, stock.InputNormalization(**options)(x, LENGTHS))


@either_way
def test_statistics_that_were_loaded_on_the_host_follow_the_input(length_aware, device, tmp_path):
    theirs, x = stock.InputNormalization(), torch.randn(3, 10, 4)
    theirs(x * 3 + 1, LENGTHS)
    theirs._save(tmp_path / "normalize.ckpt")
    parent = torch.nn.Sequential(InputNormalization(length_aware=length_aware)).to(device).eval()
    parent[0]._load(tmp_path / "normalize.ckpt")
    y = parent[0](x.to(device), LENGTHS)
    assert_close(y[:, :3].cpu(), theirs.eval()(x, LENGTHS)[:, :3])


@either_way
@pytest.mark.parametrize(("training", "epoch"), [(False, 0), (True, 5)])
def test_statistics_that_were_never_loaded_are_named(length_aware, training, epoch):
    norm = InputNormalization(length_aware=length_aware).train(training)
    if training and norm.glob_mean.numel():
        pytest.skip("Stock takes its first statistics in any epoch.")
    with pytest.raises(RuntimeError, match=r"glob_mean and glob_std.*never loaded.*recoverables"):
        norm(torch.randn(3, 10, 4), LENGTHS, epoch=epoch)


@either_way
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_out_of_the_statistics(value, length_aware, device, caplog):
    ours, theirs = InputNormalization(length_aware=length_aware), stock.InputNormalization()
    x = torch.randn(3, 10, 4)
    x[1, 2, 3] = value
    y = ours(x.to(device, copy=True), LENGTHS).cpu()
    assert_close(y[::2, :3], theirs(x[::2], LENGTHS[::2])[:, :3])
    assert_close((ours.glob_mean.cpu(), ours.glob_std.cpu()), (theirs.glob_mean, theirs.glob_std))
    assert not y[1].isfinite().all()
    assert "left rows with NaN or infinity out" in caplog.text


def with_nan_on_some_ranks(rank):
    ours, alone, x = InputNormalization(), stock.InputNormalization(), torch.randn(3, 1, 10, 4) + 2
    for batch, spoilt in zip(x, [(0, 1), (0,), (1,)], strict=True):
        ours(batch * (torch.nan if rank in spoilt else 1), torch.ones(1))
        if len(spoilt) == 1:
            with distributed.MainProcessContext():
                alone(batch, torch.ones(1))
    assert_close((ours.glob_mean, ours.glob_std), (alone.glob_mean, alone.glob_std))


def test_a_rank_whose_rows_are_all_nan_still_gets_the_others_statistics(tmp_path):
    if not hasattr(stock, "combine_gaussian_statistics_distributed"):
        pytest.skip("Stock exchanges no statistics.")
    in_two_processes(with_nan_on_some_ranks, tmp_path)

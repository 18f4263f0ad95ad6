import copy

import pytest
import torch
from speechbrain.nnet import normalization as stock
from speechbrain.processing import features as stock_features
from torch.testing import assert_close

from robust_sb import convert
from robust_sb.processing.features import InputNormalization


@pytest.mark.parametrize("kwargs", [{}, {"combine_batch_time": True}])
def test_one_value_per_channel_uses_the_running_statistics_and_leaves_them(kwargs):
    theirs = stock.BatchNorm1d(input_size=3, **kwargs)
    theirs(torch.randn(4, 9, 3) * 3 + 2)
    ours, x = convert(copy.deepcopy(theirs)), torch.randn(1, 1, 3)
    before = copy.deepcopy(ours.state_dict())
    assert_close(ours(x), copy.deepcopy(theirs).eval()(x))
    assert_close(ours.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="more than 1 value"):
        theirs(x)


@pytest.mark.parametrize("shape", [(1, 3), (1, 1, 3)])
def test_one_value_per_channel_without_running_statistics_gives_the_bias(shape):
    norm = convert(stock.BatchNorm1d(input_size=3, track_running_stats=False))
    norm.norm.bias.data.normal_()
    assert_close(norm(torch.randn(shape)).flatten(), norm.norm.bias, rtol=0, atol=1e-4)


def normalised_with_gradient(norm, x, lengths):
    x = x.clone().requires_grad_()
    y = norm(x * 1, lengths)
    (y * torch.randn_like(y)).sum().backward()
    return y, x.grad


@pytest.mark.filterwarnings("ignore:std")
def test_sentence_normalisation_of_one_frame_or_none_is_finite_and_moderate():
    x, lengths = torch.randn(3, 10, 4), torch.tensor([1.0, 0.1, 0.0])
    theirs = stock_features.InputNormalization(norm_type="sentence")
    expected, gradient = normalised_with_gradient(theirs, x, lengths)
    assert not gradient.isfinite().all()
    y, gradient = normalised_with_gradient(InputNormalization(norm_type="sentence"), x, lengths)
    assert y.abs().max() < 100
    assert gradient.abs().max() < 100
    assert_close(y[0], expected[0])


@pytest.mark.parametrize("length_aware", [False, True])
def test_a_batch_of_empty_rows_leaves_global_statistics_finite(length_aware):
    norm = InputNormalization(length_aware=length_aware)
    norm(torch.randn(2, 10, 4), torch.ones(2))
    assert norm(torch.randn(2, 1, 4), torch.zeros(2)).isfinite().all()
    assert norm.glob_mean.isfinite().all()
    assert norm.glob_std.isfinite().all()

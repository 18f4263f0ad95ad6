import pytest
import torch
from speechbrain.nnet import pooling as stock
from torch.testing import assert_close

from robust_sb.nnet import pooling
from tests.draws import draws


@draws(
    120,
    kind=["avg", "max"],
    kernel=range(1, 6),
    stride=range(1, 5),
    padding=range(0, 3),
    ceil_mode=[False, True],
    layout=["3d", "4d", "2d pooling"],
)
def test_each_row_is_pooled_as_stock_pools_it_alone_or_else_from_its_real_frames(
    kind, kernel, stride, padding, ceil_mode, layout
):
    padding = min(padding, kernel // 2)
    if layout == "2d pooling":
        name, sizes = "Pooling2d", {"kernel_size": (kernel, 1), "stride": (stride, 1)}
        sizes["padding"] = (padding, 0)
    else:
        name, sizes = "Pooling1d", {"kernel_size": kernel, "stride": stride, "padding": padding}
        sizes["input_dims"] = int(layout[0])
    theirs = getattr(stock, name)(kind, ceil_mode=ceil_mode, **sizes)
    ours = getattr(pooling, name)(kind, ceil_mode=ceil_mode, length_aware=True, **sizes)
    batch = torch.randn(11, 11, 3) if layout == "3d" else torch.randn(11, 11, 3, 2)
    batched, lengths = ours.forward_with_lengths(batch - 5, torch.arange(1, 12) / 11)
    for row in range(11):
        x = batch[row : row + 1, : row + 1] - 5  # Negative, so that zero padding would win a max.
        try:
            expected = theirs(x)
        except RuntimeError:
            expected = x.mean(1, keepdim=True) if kind == "avg" else x.amax(1, keepdim=True)
        assert_close(ours(x), expected)
        assert (lengths[row] * batched.size(1)).round() == expected.size(1)
        assert_close(batched[row : row + 1, : expected.size(1)], expected)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("lengths", [None, torch.tensor([1.0, 0.0])])
def test_statistics_of_one_frame_have_no_deviation_and_a_finite_gradient(lengths):
    x = torch.randn(2, 1, 3, requires_grad=True)
    assert stock.StatisticsPooling()(x, lengths).isnan().any()
    y = pooling.StatisticsPooling()(x, lengths)
    y.sum().backward()
    assert_close(y[0, :, :3], x[0], rtol=0, atol=1e-4)
    assert y[..., 3:].abs().max() < 1e-4
    assert x.grad.isfinite().all()


def test_statistics_of_fp16_input_do_not_overflow(device):
    x = (10 * torch.randn(2, 1000, 3)).half()
    y = pooling.StatisticsPooling(length_aware=True)(x.to(device), [1.0, 0.9])
    for row, own in enumerate([x[0].float(), x[1, :900].float()]):
        expected = torch.cat([own.mean(0), own.std(0)]).half()
        assert_close(y[row, 0].cpu(), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("length_aware", [False, True])
def test_a_dilated_window_that_steps_over_the_only_frame_gives_that_frame(length_aware, device):
    pool = pooling.Pooling1d("max", 4, padding=1, dilation=2, length_aware=length_aware)
    x = torch.randn(2, 9, 3).to(device) - 5
    assert_close(pool(x[:, :1]), x[:, :1])
    if length_aware:
        assert_close(pool(x, [1.0, 1 / 9])[1, 0], x[1, 0])

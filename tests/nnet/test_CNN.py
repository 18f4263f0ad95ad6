from itertools import product

import pytest
import torch
import torch.nn.functional as F
from speechbrain.nnet import CNN as stock
from torch.testing import assert_close

from robust_sb import InputTooShortError
from robust_sb.nnet import CNN
from robust_sb.testing import assert_batch_invariant
from tests.draws import draws

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
SPARE = {"zeros": "constant", "replicate": "replicate"}
fallbacks = list(SPARE)
paddings = ["same", "same", "valid", "causal"]
modes = ["reflect", "reflect", "circular", "replicate", "constant"]


def pair(name, fallback="zeros", **kwargs):
    theirs = getattr(stock, name)(**kwargs)
    ours = getattr(CNN, name)(**kwargs, fallback=fallback, length_aware=True)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def plain_pad(x, left, right, window, mode, fallback):
    """Pad the last axis with plain torch: by ``mode`` if torch can, then up to one window."""
    others = (0, 0) * (x.dim() - 3)
    try:
        x = F.pad(x, (left, right, *others), mode)
    except RuntimeError:
        x = F.pad(x, (left, right, *others), SPARE[fallback])
    return F.pad(x, (0, max(window - x.size(-1), 0), *others), SPARE[fallback])


@draws(
    90,
    kernel=[1, 2, 3, 4, 5, 9],
    stride=range(1, 4),
    dilation=range(1, 4),
    groups=[1, 2, 4],
    padding=paddings,
    mode=modes,
    fallback=fallbacks,
    skip=[False, True],
    inner=[0, 0, 1],
)
def test_conv1d_equals_stock_where_it_works_and_plain_torch_elsewhere(
    kernel, stride, dilation, groups, padding, mode, fallback, skip, inner
):
    theirs, ours = pair(
        "Conv1d",
        fallback,
        out_channels=4,
        in_channels=4,
        kernel_size=kernel,
        stride=stride,
        dilation=dilation,
        groups=groups,
        padding=padding,
        padding_mode=mode,
        skip_transpose=skip,
        default_padding=inner,
    )
    window = dilation * (kernel - 1) + 1
    left, right = {
        "same": stock.get_padding_elem(4, stride, kernel, dilation),
        "causal": (window - 1, 0),
        "valid": (0, 0),
    }[padding]
    layout = (lambda x: x) if skip else (lambda x: x.transpose(1, 2))
    sizes = torch.arange(1, window + 4)
    batch = torch.randn(len(sizes), 4, len(sizes))
    batched = layout(ours(layout(batch), num_frames=sizes))
    for size in sizes.tolist():
        x = batch[size - 1 : size, :, :size]
        try:
            expected, tolerance = layout(theirs(layout(x))), 0
        except RuntimeError:
            how = mode if padding == "same" else "constant"
            padded = plain_pad(x, left, right, window - 2 * inner, how, fallback)
            expected, tolerance = theirs.conv(padded), 1e-6
        assert_close(layout(ours(layout(x))), expected, rtol=0, atol=tolerance)
        assert ours.output_frames(sizes)[size - 1] == expected.size(2)
        assert_close(batched[size - 1 : size, :, : expected.size(2)], expected)


@draws(
    60,
    kernel=list(product([1, 3, 5], repeat=2)),
    stride=list(product(range(1, 3), repeat=2)),
    dilation=list(product(range(1, 3), repeat=2)),
    groups=[1, 2],
    padding=paddings,
    fallback=fallbacks,
    swap=[False, True],
    skip=[False, True],
)
def test_conv2d_falls_back_on_the_time_axis_only(
    kernel, stride, dilation, groups, padding, fallback, swap, skip
):
    theirs, ours = pair(
        "Conv2d",
        fallback,
        out_channels=2,
        in_channels=2,
        kernel_size=kernel,
        stride=stride,
        dilation=dilation,
        groups=groups,
        padding=padding,
        swap=swap,
        skip_transpose=skip,
    )
    inside = (0, 3, 1, 2) if swap else (0, 3, 2, 1)  # From [batch, time, frequency, channels].
    outside = torch.tensor(inside).argsort().tolist()

    def run(conv, x, **lengths):
        return conv(x.permute(inside), **lengths).permute(outside) if skip else conv(x, **lengths)

    sizes = torch.arange(1, 12)
    batch = torch.randn(11, 11, 10, 2)
    batched = run(ours, batch, num_frames=sizes)
    for size in sizes.tolist():
        x = batch[size - 1 : size, :size]
        try:
            expected = run(theirs, x)
        except RuntimeError:
            padded = x.permute(inside)
            for i in (1, 0):
                amounts = {
                    "same": stock.get_padding_elem(2, stride[i], kernel[i], dilation[i]),
                    "causal": (0 if i else (kernel[0] - 1) * dilation[1], 0),
                    "valid": (0, 0),
                }[padding]
                mode = "reflect" if padding == "same" else "constant"
                window = dilation[i] * (kernel[i] - 1) + 1
                padded = plain_pad(padded, *amounts, window, mode, fallback).mT
            expected = theirs.conv(padded).permute(outside)
        assert_close(run(ours, x), expected)
        assert_close(batched[size - 1 : size, : expected.size(1)], expected)


def test_padding_mode_zeros_pads_with_zeros_where_stock_always_fails():
    theirs, ours = pair(
        "Conv1d", out_channels=2, kernel_size=5, in_channels=3, padding_mode="zeros"
    )
    x = torch.randn(2, 9, 3)
    with pytest.raises(NotImplementedError):
        theirs(x)
    assert_close(ours(x), F.conv1d(x.mT, theirs.conv.weight, theirs.conv.bias, padding=2).mT)


@pytest.mark.parametrize(
    ("kwargs", "needed"),
    [
        ({"kernel_size": 31, "padding_mode": "circular"}, 15),
        ({"kernel_size": 31, "padding": "valid"}, 31),
        ({"kernel_size": 5, "dilation": 4, "stride": 2}, 13),
    ],
)
def test_other_geometries_run_one_frame_under_stocks_minimum(kwargs, needed):
    theirs, ours = pair("Conv1d", out_channels=2, in_channels=3, **kwargs)
    x = torch.randn(1, needed, 3)
    assert_close(ours(x), theirs(x), rtol=0, atol=0)
    with pytest.raises(RuntimeError):
        theirs(x[:, 1:])
    assert ours(x[:, 1:]).isfinite().all()
    assert ours(x[:, :1]).shape == (1, 1, 2)


@pytest.mark.parametrize(
    ("name", "shape", "kwargs"),
    [
        ("Conv1d", (3, 20), {}),
        ("Conv1d", (3, 20), {"out_channels": 1, "skip_transpose": True}),
        ("Conv1d", (3, 20, 4), {"weight_norm": True}),
        ("Conv2d", (3, 20, 8), {"out_channels": 1, "swap": True}),
        ("Conv2d", (3, 20, 8, 2), {"max_norm": 0.1}),
    ],
)
def test_unusual_layouts_and_norms_equal_stock(name, shape, kwargs):
    theirs, ours = pair(name, **{"out_channels": 2, "kernel_size": 5, **kwargs}, input_shape=shape)
    x = torch.randn(shape)
    assert_close(ours(x, torch.ones(3)), theirs(x))
    assert_batch_invariant(ours, x, torch.tensor([1.0, 0.5, 0.1]))


@pytest.mark.parametrize(("name", "frame"), [("Conv1d", (4,)), ("Conv2d", (8, 2))])
def test_scripted_convolution_takes_short_input_and_lengths(name, frame, tmp_path):
    _, conv = pair(name, out_channels=2, kernel_size=7, input_shape=(2, 20, *frame))
    torch.jit.script(conv).save(tmp_path / "conv.pt")
    scripted = torch.jit.load(tmp_path / "conv.pt")
    for size in (1, 3, 4, 20):
        x, lengths = torch.randn(2, size, *frame), torch.tensor([1.0, 0.6])
        assert_close(scripted(x), conv(x))
        assert_close(scripted(x, lengths), conv(x, lengths))


@pytest.mark.parametrize(("name", "frame"), [("Conv1d", (4,)), ("Conv2d", (8,)), ("SincConv", ())])
def test_no_frames_at_all_is_an_error_that_carries_the_lengths(name, frame):
    _, conv = pair(name, out_channels=2, kernel_size=3, input_shape=(2, 20, *frame))
    with pytest.raises(
        InputTooShortError, match=f"{name} got 0 frames.*MinLengthSampler"
    ) as caught:
        conv(torch.zeros(2, 0, *frame))
    assert (caught.value.length, caught.value.needed) == (0, 1)
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1.0, 1.5], r"lengths\[1\] is 1.5"),
        ([-0.5, 1.0], r"lengths\[0\] is -0.5"),
        ([1.0, float("nan")], r"lengths\[1\] is nan"),
        ([10, 7], "lengths are relative"),
        ([1.0], "batch of 2 rows"),
        ([[1.0], [1.0]], "batch of 2 rows"),
    ],
)
def test_bad_lengths_are_refused(lengths, message):
    _, conv = pair("Conv1d", out_channels=2, kernel_size=3, in_channels=4)
    with pytest.raises(ValueError, match=message):
        conv(torch.zeros(2, 10, 4), torch.tensor(lengths))


def test_counts_for_another_batch_are_refused():
    _, conv = pair("Conv1d", out_channels=2, kernel_size=3, in_channels=4)
    with pytest.raises(ValueError, match=r"num_frames has shape \[1\] for a batch of 2"):
        conv(torch.zeros(2, 10, 4), num_frames=torch.tensor([5]))


def test_lengths_change_nothing_if_length_aware_is_false():
    conv, x = CNN.Conv1d(2, 5, in_channels=4, length_aware=False), torch.randn(2, 10, 4)
    assert torch.equal(conv(x, torch.tensor([1.0, 0.5])), conv(x))

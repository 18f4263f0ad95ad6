import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from speechbrain.lobes.models.convolution import ConvolutionalSpatialGatingUnit
from speechbrain.lobes.models.transformer.Conformer import ConvolutionModule
from speechbrain.nnet.CNN import Conv1d, Conv2d
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import robust_sb
from robust_sb import convert
from robust_sb.fast import channels_last
from robust_sb.testing import assert_batch_invariant
from tests.draws import draws


def units(width=64, **kwargs):
    theirs = ConvolutionalSpatialGatingUnit(width, **kwargs)
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.5)
    return theirs, convert(copy.deepcopy(theirs), length_aware=True)


def results(model, x, *args):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = model(x, *args)
    weights = torch.arange(y.numel()).view(y.shape).sin() + 0.5
    return y, *torch.autograd.grad((y * weights).sum(), [x, *model.parameters()])


def assert_within_rounding(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(
            ours, theirs, rtol=0, atol=1e-5 * max(float(theirs.detach().abs().max()), 1e-3)
        )


@pytest.mark.parametrize("shape", [(12, 16), (5, 100), (1, 600)])
def test_full_width_gating_unit_is_within_rounding_of_stock(shape):
    (theirs, ours), x = units(3072), torch.randn(*shape, 3072)
    found = results(ours, x)
    assert_within_rounding(found, results(theirs, x))
    with torch.inference_mode():
        assert_within_rounding([ours(x)], found[:1])


@draws(
    60,
    counts=lambda rng: rng.choices([0, 1, 2, 15, 16, *range(3, 70, 9)], k=rng.randint(1, 5)),
    kernel=[3, 7, 31],
    fallback=["zeros", "replicate"],
)
def test_the_tuned_unit_gives_the_plain_paths_results_under_nan_padding(counts, kernel, fallback):
    ours = convert(units(1024, kernel_size=kernel)[1], fallback, length_aware=True)
    counts = torch.tensor([70, *counts])
    x = torch.randn(len(counts), 70, 1024)
    own = (torch.arange(70) < counts.unsqueeze(1)).unsqueeze(2)

    def own_results():
        torch.manual_seed(1)
        padded = x.masked_fill(~own, torch.nan).requires_grad_()
        y = ours(padded, counts / 70) * own
        return y, *torch.autograd.grad(y, [padded, *ours.parameters()], torch.randn(y.shape))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ours.conv.conv, "_conv_forward", None)  # The plain path would call it.
        found = own_results()
    with torch.backends.mkldnn.flags(enabled=False):
        assert_within_rounding(found, own_results())


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("padding", [0, 2, 4])
def test_depthwise_derivatives_match_finite_differences(check, padding):
    assert check(channels_last.depthwise, (*doubles((2, 7, 3), (3, 1, 5), (3,)), padding))


def test_a_gradient_penalty_equals_stocks():
    def penalty(model, x):
        (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(model.parameters()))

    (theirs, ours), x = units(), torch.randn(60, 20, 64, requires_grad=True)
    assert_within_rounding(penalty(ours, x), penalty(theirs, x))


@pytest.mark.parametrize("rows", [3, 60], ids=["plain", "tuned"])
@pytest.mark.parametrize(
    "options", [{}, {"use_linear_after_conv": True}, {"activation": partial(torch.nn.Softmax, 2)}]
)
def test_dropout_draws_stocks_mask_from_the_same_seed(rows, options):
    (theirs, ours), x = units(dropout=0.3, **options), torch.randn(rows, 20, 64)
    assert_within_rounding(results(ours, x), results(theirs, x))


@pytest.mark.parametrize(
    "norm", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm]
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_on_the_inner_convolution_is_applied(norm):
    (theirs, ours), x = units(), torch.randn(60, 20, 64)
    for unit in theirs, ours:
        for parameter in norm(unit.conv.conv).parameters():
            parameter.data.mul_(2)
    assert_within_rounding(results(ours, x), results(theirs, x))


@pytest.mark.parametrize(
    "path", ["conv.conv", "conv", "norm", "norm.norm", "activation", "dropout"]
)
def test_a_hook_inside_the_unit_still_runs(path):
    (theirs, ours), x = units(), torch.randn(60, 20, 64)
    for unit in theirs, ours:
        unit.get_submodule(path).register_forward_hook(lambda module, inputs, y: y * 2)
    assert_within_rounding(results(ours, x), results(theirs, x))


def test_autocast_gives_stocks_type_and_values():
    (theirs, ours), x = units(), torch.randn(60, 20, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(x), theirs(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_function_transforms_and_forward_mode_take_the_plain_path():
    (theirs, ours), x = units(), torch.randn(60, 20, 64)
    assert_close(torch.vmap(ours)(x[None]), theirs(x)[None], rtol=1e-4, atol=1e-4)
    dual = torch.autograd.forward_ad
    with dual.dual_level():
        x = dual.make_dual(x, torch.randn_like(x))
        assert_close(dual.unpack_dual(ours(x)).tangent, dual.unpack_dual(theirs(x)).tangent)


def test_tuned_unit_is_batch_invariant_under_checkpointing():
    assert_batch_invariant(
        units(1024)[1],
        torch.randn(3, 40, 1024),
        torch.tensor([1.0, 0.4, 0.1]),
        run=lambda *call: checkpoint(*call, use_reentrant=False),
        fill=float("nan"),
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda s: Conv1d(64, 9, s, groups=64), (4, 600, 64)),
        (lambda s: Conv1d(64, 5, s, groups=64, padding="causal", bias=False), (8, 70, 64)),
        (lambda s: Conv1d(64, 5, s, groups=64, padding="valid", default_padding=1), (8, 70, 64)),
        (lambda s: Conv2d(16, (3, 5), s, stride=(1, 2)), (8, 210, 80)),
        (lambda s: Conv2d(16, (3, 5), s, swap=True), (8, 210, 80)),
        (
            lambda s: Conv2d(16, (5, 3), s, stride=(2, 1), swap=True, padding="causal"),
            (4, 55, 20, 32),
        ),
        (lambda s: ConvolutionModule(32), (3, 40, 32)),
        (lambda s: ConvolutionModule(32, causal=True), (3, 40, 32)),
    ],
)
def test_other_tuned_convolutions_are_within_rounding_of_stock(build, shape, monkeypatch):
    theirs, x = build(shape), torch.randn(shape)
    theirs.train(not getattr(theirs, "swap", False))  # Swapped, training takes the plain path.
    ours, expected = convert(copy.deepcopy(theirs)), results(theirs, x)
    monkeypatch.setattr(ours.conv, "_conv_forward", None)  # The plain path would call it.
    assert_within_rounding(results(ours, x), expected)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda s: Conv1d(64, 9, s, groups=64), (4, 600, 64)),
        (lambda s: Conv1d(64, 5, s, groups=64, padding="valid"), (8, 70, 64)),
        *(
            (partial(Conv2d, 16, (3, 5), padding=padding, swap=swap), shape)
            for padding in ("same", "valid", "causal")
            for swap in (False, True)
            for shape in ((8, 210, 80), (4, 55, 20, 32))
        ),
    ],
)
def test_dropout_after_a_tuned_convolution_draws_stocks_mask(build, shape):
    theirs, x = torch.nn.Sequential(build(shape), torch.nn.Dropout()), torch.randn(shape)
    assert_within_rounding(results(convert(copy.deepcopy(theirs)), x), results(theirs, x))


def test_depthwise_output_may_be_changed_in_place():
    x, weight = (t.float() for t in doubles((2, 9, 3), (3, 1, 5)))
    y = channels_last.depthwise(x, weight, None).relu_()
    expected = F.conv1d(x.mT, weight, groups=3).mT.relu()
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("fallback", ["zeros", "replicate"])
@pytest.mark.parametrize(("kernel", "padding"), [(1, "same"), (3, "same"), (5, "causal")])
def test_a_product_on_windows_equals_the_plain_convolution(kernel, padding, fallback):
    options = {"dilation": 3, "padding": padding, "fallback": fallback, "length_aware": True}
    conv, counts = robust_sb.Conv1d(128, kernel, in_channels=64, **options), [200, 2, 0, 77]
    x = torch.randn(4, 200, 64, requires_grad=True)
    own = (torch.arange(200) < torch.tensor(counts).unsqueeze(1)).unsqueeze(2)

    def results():
        y = conv(torch.where(own, x, torch.nan), num_frames=torch.tensor(counts))
        return y, torch.autograd.grad((y * own).sin().sum(), [x, *conv.parameters()])

    found = results()
    with torch.backends.mkldnn.flags(enabled=False):
        y, gradients = results()
    assert y[2].any() and bool(found[0][2].any()) != torch.backends.mkldnn.is_available()
    assert_close((found[0] * own, found[1]), (y * own, gradients), rtol=1e-4, atol=1e-4)

"""Modules that have no class of ours: exact, or the reason is said."""

import copy
import pickle
import random

import pytest
import torch
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.ResNet import ResNet
from speechbrain.lobes.models.transformer.TransformerLM import TransformerLM
from speechbrain.nnet import CNN, RNN, containers, linear, normalization, pooling
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.swap.conversion import revert
from tests.swap.support import SIZES, Apply, Residual, assert_rows_equal_alone, batch, counts_of
from tests.zoo import CASES


def connected():
    blocks = containers.ConnectBlocks(input_shape=(2, 20, 4))
    for _ in range(2):
        blocks.append(CNN.Conv1d, out_channels=4, kernel_size=3, end_of_block=True)
    return blocks


FOREIGN = {
    "GroupNorm": lambda: normalization.GroupNorm(input_size=4, num_groups=2),
    "InstanceNorm1d": lambda: normalization.InstanceNorm1d(input_size=4, track_running_stats=False),
    "Residual": Residual,
    "ConnectBlocks": connected,
    "QuasiRNN": lambda: RNN.QuasiRNN(4, input_shape=(2, 20, 4), bidirectional=True),
    "stride": lambda: Apply(lambda x: x[:, ::3].cumsum(1).flip(1)),
    "upsampling": lambda: Apply(lambda x: x.flip(1).repeat_interleave(2, 1)),
    "pooled away": lambda: Apply(lambda x: x.mean(1)),
    "softmax over time": lambda: nn.Softmax(1),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("way", ["container", "carried"])
def test_a_foreign_module_gives_each_row_what_it_gives_alone(name, way, device):
    layer = FOREIGN[name]().eval().to(device)
    stock = copy.deepcopy(layer)
    x, lengths = batch(4)
    x = x.to(device)
    if way == "container":
        y = LengthsCapableSequential(layer, length_aware=True)(x, lengths)
    else:
        y = first(robust_sb.convert(layer, length_aware=True)(robust_sb.carry(x, lengths)))
    assert_rows_equal_alone(y, lambda row: first(stock(row)), x)


@pytest.mark.parametrize(
    ("name", "rule"), [("stride", lambda n: (n + 2) // 3), ("upsampling", lambda n: 2 * n)]
)
def test_the_output_counts_are_read_off_the_results(name, rule):
    layer = robust_sb.convert(FOREIGN[name](), length_aware=True)
    assert counts_of(layer(robust_sb.carry(*batch(4)))) == [rule(n) for n in SIZES]


def random_link(draw):
    return draw.choice(
        [
            lambda: nn.Linear(4, 4),
            lambda: nn.LayerNorm(4),
            nn.Tanh,
            lambda: nn.Softmax(draw.choice([1, 2])),
            lambda: nn.Sequential(Residual(), nn.GELU()),
            lambda: linear.Linear(4, input_size=4),
            lambda: CNN.Conv1d(4, draw.choice([1, 3]), in_channels=4, stride=draw.choice([1, 2])),
            lambda: pooling.Pooling1d(draw.choice(["avg", "max"]), 2),
            lambda: RNN.GRU(2, input_size=4, bidirectional=True),
            FOREIGN["GroupNorm"],
            FOREIGN["upsampling"],
            Residual,
            lambda: Apply(lambda x: x - x.mean(1, keepdim=True) / 2),
            lambda: Apply(lambda x: x[:, ::2].roll(1, 1)),
        ]
    )()


@pytest.mark.parametrize("seed", range(30))
def test_rows_and_gradients_of_a_random_chain_equal_those_alone(seed):
    draw = random.Random(seed)
    links = [random_link(draw) for _ in range(draw.randint(2, 6))]
    model = LengthsCapableSequential(*links, nn.Linear(4, 4), length_aware=True).double()
    sizes = [draw.randint(1, 30) for _ in range(4)]
    x, lengths = batch(4, sizes=sizes)
    x = x.double().requires_grad_()
    inputs = [x, *model.parameters()]

    y, y_lengths = model.forward_with_lengths(x, lengths)
    for row, size in enumerate(sizes):
        alone = x[row : row + 1, :size]
        for link in model.values():
            alone = first(link(alone))
        own = y[row : row + 1, : round(float(y_lengths[row]) * y.size(1))]
        assert_close(own, alone, rtol=0, atol=1e-4)
        weights = torch.randn_like(alone)
        found = torch.autograd.grad(own, inputs, weights, retain_graph=True)
        assert_close(found, torch.autograd.grad(alone, inputs, weights), rtol=1e-4, atol=1e-4)


def test_resnet_ignores_the_lengths_that_it_takes_and_is_exact_all_the_same():
    stock = ResNet(input_size=16, channels=[4, 4, 4, 4], block_sizes=[1] * 4, lin_neurons=4).eval()
    model = robust_sb.convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(16, sizes=(40, 23, 31))
    assert_rows_equal_alone(model(robust_sb.carry(x, lengths), lengths), stock, x, (40, 23, 31))


def test_pooling_over_time_on_the_last_axis():
    stock = pooling.Pooling1d("avg", 4, pool_axis=2, ceil_mode=True)
    model = robust_sb.convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(4)
    y = model(robust_sb.carry(x.transpose(1, 2), lengths, dim=2))
    assert_rows_equal_alone(y, lambda row: stock(row.transpose(1, 2)), x)
    assert_rows_equal_alone(model(x.transpose(1, 2), lengths), lambda r: stock(r.mT), x)


def test_a_zero_in_the_middle_of_a_language_models_row_is_not_its_end():
    stock = TransformerLM(9, 8, 2, 1, 0, 16).eval()
    tokens = torch.tensor([[1, 5, 0, 7, 8]])
    assert_close(robust_sb.convert(copy.deepcopy(stock), length_aware=True)(tokens), stock(tokens))


def front_end():
    return ConvolutionFrontEnd((2, 20, 4), 2, 1, (3, 3), strides=(2, 2)).eval()


def test_a_hook_on_an_inner_container_is_called_with_that_container():
    model, seen = robust_sb.convert(front_end(), length_aware=True), []
    convs = model.convblock_0.convs
    convs.register_forward_hook(lambda module, args, y: seen.append((module, y.size(1))))
    model(*batch(4))
    assert seen == [(convs, 12)]


def test_several_rows_and_no_lengths_are_warned_of_once_with_the_path(caplog):
    model = robust_sb.convert({"CNN": front_end()}, length_aware=True)["CNN"]
    model(torch.randn(1, 20, 4))
    assert not caplog.messages
    for _ in range(2):
        model(torch.randn(2, 20, 4))
    (said,) = caplog.messages
    assert said.startswith("CNN ") and "no lengths" in said and "robust_sb.carry" in said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", ["export", "compile", "trace"])
def test_a_foreign_module_stays_batched_in_a_graph_and_says_so(capture, caplog):
    block = Residual()
    model = LengthsCapableSequential(block=block, length_aware=True)
    x, lengths = batch(4, fill=0)
    if capture == "export":
        graph = torch.export.export(model, (x, lengths), strict=False).module()
    elif capture == "compile":
        graph = torch.compile(model, backend="eager", fullgraph=True)
    else:
        graph = torch.jit.trace(model, (x, lengths), check_trace=False)
    assert_close(graph(x, lengths), block(x))
    assert caplog.text.count("block (Residual) is traced by export") == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.jit.script])
def test_a_wrapped_child_is_exact(wrap):
    stock = nn.Sequential(CNN.Conv1d(4, 3, in_channels=4, stride=2), Residual())
    child = wrap(robust_sb.convert(copy.deepcopy(stock)))
    x, lengths = batch(4)
    model = robust_sb.convert(nn.Sequential(child), length_aware=True)
    assert_rows_equal_alone(model(robust_sb.carry(x, lengths)), stock, x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_converted_foreign_module_is_exact_with_its_own_weights(duplicate):
    original = robust_sb.convert(Residual(), length_aware=True)
    twin = duplicate(original)
    nn.init.normal_(twin.conv.weight)
    x, lengths = batch(4)
    assert_rows_equal_alone(twin(robust_sb.carry(x, lengths)), twin.forward, x)


def test_reverting_leaves_no_interception_on_a_module():
    block = Residual()
    block.__class__ = type("Coder", (Residual,), {"encode": Residual.forward})
    before = set(vars(block))
    assert set(vars(robust_sb.convert(block, length_aware=True))) > before | {"encode"}
    revert(block)
    assert set(vars(block)) == before


def test_one_row_needs_no_lengths_even_if_a_layer_gets_its_chunks_as_rows(caplog):
    model = CASES["SepformerWrapper"].build("speechbrain").eval()
    robust_sb.convert(model.masknet, length_aware=True)(model.encoder(torch.randn(1, 400)))
    assert not caplog.messages


@pytest.mark.parametrize("is_method", [False, True])
def test_a_module_that_passes_the_lengths_on_by_itself_stays_batched(is_method, caplog):
    class Explicit(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = robust_sb.Conv1d(4, 3, in_channels=4, stride=2)

        def forward(self, x, lengths):
            if is_method:
                return self.conv.forward_with_lengths(x, lengths)
            return robust_sb.forward_with_lengths(self.conv, x, lengths)

    model, (x, lengths) = robust_sb.convert(Explicit(), length_aware=True), batch(4)
    y, after = model(robust_sb.carry(x, lengths), lengths)
    assert_rows_equal_alone(y, model.conv, x)
    assert (after * 12).round().tolist() == counts_of(y) == [12, 5, 9, 5, 6]
    assert not caplog.messages


def test_forward_with_lengths_leaves_a_modules_own_argument_alone():
    class TakesCounts(torch.nn.Conv1d):
        def forward(self, x, lengths=None):
            assert lengths is None
            return super().forward(x.mT).mT

    model, (x, lengths) = robust_sb.convert(TakesCounts(4, 4, 3, 2), length_aware=True), batch(4)
    y, after = robust_sb.forward_with_lengths(model, x, lengths)
    assert_rows_equal_alone(y, model, x)
    assert (after * y.size(1)).round().tolist() == [11, 4, 8, 4, 5]

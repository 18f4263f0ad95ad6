"""A skewed batch runs as groups of rows of like length, and gives what the whole batch does."""

import copy

import pytest
import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.ContextNet import ContextNet
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from speechbrain.lobes.models.Xvector import Xvector
from torch.testing import assert_close

import robust_sb
from robust_sb.core.frames import Frames
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.ragged.joining import NotByRowError, joined_groups
from robust_sb.swap.packed import groups_for
from tests.swap.support import assert_rows_equal_alone, batch, counts_of, multiplications

SKEWED = (40, 900, 30, 0)
MODELS = {
    "Fbank": (lambda: Fbank(n_mels=8, deltas=True), ()),
    "front end": (lambda: ConvolutionFrontEnd((2, 20, 40), 2, 1, (2, 2), strides=(2, 2)), (40,)),
    "CRDNN": (
        lambda: CRDNN(40, cnn_channels=[4, 4], rnn_layers=1, rnn_neurons=64, dnn_neurons=4),
        (40,),
    ),
    "ContextNet": (lambda: ContextNet((2, 20, 40), 8, [8, 8], 3, [1, 2], 2, 1), (40,)),
    "ECAPA": (lambda: ECAPA_TDNN(40, channels=[16] * 4 + [48], lin_neurons=4), (40,)),
    "x-vector": (lambda: Xvector(in_channels=40, tdnn_channels=[16] * 5, lin_neurons=4), (40,)),
}


def prepared(name, device="cpu"):
    make, frame = MODELS[name]
    stock = make().eval().to(device)
    sizes = SKEWED if frame else [100 * size for size in SKEWED]
    x, lengths = (tensor.to(device) for tensor in batch(*frame, sizes=sizes))
    return stock, robust_sb.convert(copy.deepcopy(stock), length_aware=True), x, lengths, sizes


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_short_rows_beside_a_long_one_cost_their_own_work(name, device):
    stock, ours, x, lengths, sizes = prepared(name, device)
    y = ours(robust_sb.carry(x, lengths))
    assert_rows_equal_alone(y, stock, x, sizes[:3])
    assert y.shape == stock(x).shape
    if y.size(1) > 1:
        assert counts_of(y) == [stock(x[:1, :n]).size(1) if n else 0 for n in sizes]
    assert type(ours(x, lengths)) is type(x)
    assert multiplications(lambda: ours(x, lengths)) < 0.35 * multiplications(lambda: stock(x))


@pytest.mark.parametrize("name", ["front end", "ECAPA"])
def test_gradients_come_through_the_groups(name):
    stock, ours, x, lengths, sizes = prepared(name)
    y = ours(x, lengths)
    for row, size in enumerate(sizes[:3]):
        alone = stock(x[row : row + 1, :size])[0]
        (alone.sin().sum() + y[row, : len(alone)].sin().sum()).backward(retain_graph=True)
    found, expected = ({k: p.grad for k, p in m.named_parameters()} for m in (ours, stock))
    assert_close(found, expected, rtol=1e-3, atol=1e-2)


def test_batch_statistics_and_hooks_keep_a_batch_whole():
    _, model, x, lengths, _ = prepared("x-vector")
    frames = Frames.of(x, lengths)
    assert groups_for(model, x, frames, 1e5) == [[1], [0, 2, 3]]
    assert groups_for(model.train(), x, frames, 1e5) is None
    model.eval().blocks[0].register_forward_hook(lambda *_: None)
    assert groups_for(model, x, frames, 1e5) is None


def test_only_a_cpu_splits_a_batch_that_is_not_skewed(device):
    _, model, *_ = prepared("x-vector")
    x, lengths = batch(40, sizes=(900, 600, 880, 610))
    expected = [[0, 2], [3, 1]] if device.type == "cpu" else None
    assert groups_for(model, x.to(device), Frames.of(x, lengths), 1e6) == expected


@torch.no_grad()
def test_a_container_runs_a_batch_of_mostly_padding_in_groups():
    stock, sizes, shapes = Fbank(n_mels=8), (2000, 300000, 900, 5000), []

    class Watching(torch.nn.Tanh):
        def __call__(self, x):
            shapes.append(x.shape[:2])
            return super().__call__(x)

    x, lengths = batch(sizes=sizes)
    model = LengthsCapableSequential(copy.deepcopy(stock), Watching(), length_aware=True)
    shapes.clear()
    y = model(robust_sb.carry(x, lengths))
    assert_rows_equal_alone(y, lambda row: stock(row).tanh(), x, sizes)
    assert counts_of(y) == [n // 160 + 1 for n in sizes]
    assert shapes == [(1, 1876), (3, 32)]


def test_outputs_are_joined_by_the_one_axis_that_follows_the_groups():
    first = {"text": ["b"], "layers": torch.ones(2, 1, 3), "cache": None}
    second = {"text": ["c", "a"], "layers": torch.full((2, 2, 1), 2.0), "cache": None}
    found = joined_groups([first, second], [[1], [2, 0]])
    assert found["text"] == ["a", "b", "c"] and found["cache"] is None
    assert found["layers"][1].tolist() == [[2, 0, 0], [1, 1, 1], [2, 0, 0]]


@pytest.mark.parametrize(
    "part", [torch.ones(()), torch.ones(2, 2), "text", ["a"], torch.ones(2).numpy()]
)
def test_an_output_that_does_not_show_its_rows_is_refused(part):
    with pytest.raises(NotByRowError):
        joined_groups([part, part], [[0, 1], [2, 3]])


def test_an_output_that_only_the_first_group_lacks_is_refused():
    with pytest.raises(NotByRowError):
        joined_groups([None, ["a"]], [[0], [1]])

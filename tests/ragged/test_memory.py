"""On tensors large enough to be sliced, the padding is still left out, and is not copied."""

import copy
import gc
import weakref
from itertools import permutations

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.core import padding, tails
from robust_sb.core.frames import Frames
from robust_sb.nnet.normalization import BatchNorm2d
from robust_sb.nnet.RNN import LSTM
from robust_sb.ragged.rules import recurrent
from robust_sb.ragged.tensor import plain
from tests.ragged.programs import verdict
from tests.swap.support import SIZES, Apply, assert_rows_equal_alone, batch


@pytest.fixture(autouse=True)
def always_sliced(monkeypatch):
    monkeypatch.setattr(tails, "_LEAST_IN_A_ROW", 1)


def test_no_random_program_is_wrong_in_silence():
    verdicts = [verdict(seed) for seed in range(100, 125)]
    assert [program for outcome, program in verdicts if outcome == "silent"] == []


def kept_bytes(run):
    storages = {}

    def keep(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        output = run()  # It keeps each storage from being used again.
    return sum(storages.values()) if output.requires_grad else 0


def test_a_stack_of_convolutions_keeps_no_copy_of_its_activations(device):
    layers = [part for _ in range(6) for part in (nn.Conv1d(32, 32, 3, padding=1), nn.ReLU())]
    stock, (x, lengths) = nn.Sequential(*layers).to(device), batch(32, fill=0)
    model, x = robust_sb.convert(copy.deepcopy(stock), length_aware=True), x.mT.to(device)
    if device.type == "gpu":
        pytest.skip("The stand-in's tensors have no memory.")
    model(carry(x, lengths, 2))
    ours = kept_bytes(lambda: model(carry(x, lengths, 2)))
    assert 0 < ours < kept_bytes(lambda: stock(x)) + x.nbytes / 2


def test_an_operator_leaves_no_tensor_for_the_garbage_collector():
    x, conv = carry(*batch(4)).mT, nn.Conv1d(4, 4, 3)
    conv(x)
    gc.disable()
    try:
        left = weakref.ref(hidden := x.relu())
        conv(hidden)
        del hidden
        assert left() is None
    finally:
        gc.enable()


class Masking(nn.Linear):
    def forward(self, x, lengths):
        own = torch.arange(x.size(1)) < (lengths * x.size(1)).round()[:, None]
        return super().forward(x) * own[..., None]


@pytest.mark.parametrize("fill", [3, torch.nan])
def test_a_module_that_runs_as_it_is_gets_a_copy_only_for_wild_padding(fill):
    model, seen = robust_sb.convert(Masking(4, 4), length_aware=True), []
    x, lengths = batch(4, fill=fill)
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert plain(model(carry(x, lengths), lengths)).isfinite().all()
    assert type(seen[-1]) is torch.Tensor
    assert (seen[-1].data_ptr() == x.data_ptr()) == (fill == 3)


def test_spreading_own_frames_keeps_only_their_places():
    frames, own = Frames(torch.tensor([3, 1])), torch.randn(4, 100, requires_grad=True)
    assert kept_bytes(lambda: frames.spread(own, 3)) < own.nbytes / 10


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
@pytest.mark.parametrize("fallback", ["zeros", "replicate"])
@pytest.mark.parametrize("shape", [(2, 2, 5, 1), (3, 0, 4, 1), (0, 0, 8, 2)])
@pytest.mark.parametrize("dim", [1, 2])
def test_padding_by_slices_equals_padding_by_indices(mode, fallback, shape, dim):
    x = batch(2, sizes=(6, 1, 0, 3))[0].double().transpose(1, dim).requires_grad_()
    frames, geometry = Frames(torch.tensor([6, 1, 0, 3]), dim), padding.Geometry(*shape, mode)
    found, wanted = (
        frames.pad(x, geometry, fallback),
        padding.pad(x, dim, geometry, fallback, frames.counts),
    )
    assert "_Pad" in found.grad_fn.name() and found.equal(wanted)
    weights = torch.randn_like(found).requires_grad_()
    first = [torch.autograd.grad(y, x, weights, create_graph=True)[0] for y in (found, wanted)]
    assert_close(*first)
    assert_close(*(torch.autograd.grad(g.square().sum(), weights)[0] for g in first))
    many = torch.randn(2, *found.shape).double()
    assert_close(*(torch.autograd.grad(y, x, many, is_grads_batched=True) for y in (found, wanted)))


def test_an_lstm_that_is_given_lengths_keeps_no_more_than_stocks_and_learns_the_same():
    model = LSTM(32, input_size=4, num_layers=2, bidirectional=True, length_aware=True)
    stock, (x, lengths) = model._stock(32, input_size=4, num_layers=2, bidirectional=True), batch(4)
    stock.load_state_dict(model.state_dict())
    ours = kept_bytes(lambda: model(x, lengths=lengths)[0])
    assert 0 < ours < kept_bytes(lambda: stock(x.nan_to_num(), lengths=lengths)[0])
    model(x, lengths=lengths)[0].square().sum().backward()
    sum(stock(x[row : row + 1, :n])[0].square().sum() for row, n in enumerate(SIZES)).backward()
    for found, wanted in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(found.grad, wanted.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("least", [1, 10**9])
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_batch_norms_gradient_does_not_depend_on_the_order_in_memory(is_ours, least, monkeypatch):
    monkeypatch.setattr(tails, "_LEAST_IN_A_ROW", least)
    x, lengths = batch(3, 4, sizes=(5, 2, 3), fill=0)
    norm = BatchNorm2d(input_size=4, length_aware=True) if is_ours else nn.BatchNorm2d(4)
    x, dim = (x, 1) if is_ours else (x.transpose(1, 3), 3)
    weights, found = torch.randn(x.shape), []
    for order in permutations(range(4)):
        for pair in (order, (0, 1, 2, 3)), ((0, 1, 2, 3), order):
            given, grad = (torch.empty_permuted(x.shape, each) for each in pair)
            y = plain(norm(carry(given.copy_(x).requires_grad_(), lengths, dim)))
            found += torch.autograd.grad(y, given, grad.copy_(weights))
            assert_close(found[-1], found[0], rtol=1e-4, atol=1e-4)


class Reusing(nn.Module):
    """Its result is kept by operators whose gradient is not finite at 0, and then convolved."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        h = self.linear(x)
        gate = h[:, :-1].sigmoid()
        y = h[:, 1:] / gate + gate.sqrt()
        return y + self.conv(gate.mT).mT + self.conv(h.mT).mT[:, :-1] + h[:, :-1].square()


def test_zeroing_in_place_spoils_no_gradient_and_leaves_the_input_alone():
    stock, (x, lengths) = Reusing(), batch(4, fill=3)
    model, before = robust_sb.convert(copy.deepcopy(stock), length_aware=True), x.clone()
    y, counts = plain(model(carry(x, lengths))), (lengths * 24).round().long().tolist()
    sum(y[row, : n - 1].square().sum() for row, n in enumerate(counts)).backward()
    sum(stock(x[row : row + 1, :n]).square().sum() for row, n in enumerate(counts)).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-3)
    assert x.equal(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_are_sliced_too(dtype):
    x, lengths = batch(4)
    model = Apply(lambda x: x.amax(1, True).double() + x.double().sum(1, True))
    assert_rows_equal_alone(model(carry(x.to(dtype), lengths)), model, x.to(dtype))


def test_batched_and_second_gradients_pass_through_a_batch_norm():
    x, lengths = batch(2, sizes=(4, 2, 3), fill=1)

    def run(x):
        y = nn.functional.batch_norm(carry(x, lengths).mT, None, None, training=True)
        return plain(y.pow(3).mean(2))

    x = x.double().requires_grad_()
    assert torch.autograd.gradcheck(run, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, x)


@pytest.mark.parametrize(
    "kind", [nn.LSTM, nn.GRU, nn.RNN, lambda *a, **k: nn.LSTM(*a, **k, proj_size=2)]
)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_recurrent_layers_give_each_rows_states_without_packing(kind, bidirectional, monkeypatch):
    monkeypatch.delattr("robust_sb.ragged.rules.recurrent.pack_padded_sequence")
    rnn, (x, lengths) = kind(4, 3, 2, batch_first=True, bidirectional=bidirectional), batch(4)

    def run(x):
        y, states = rnn(x)
        states = [states] if isinstance(states, torch.Tensor) else states
        return y + sum(state.square().sum((0, 2)) for state in states)[:, None, None]

    assert_rows_equal_alone(run(carry(x, lengths)), run, x)


def test_the_packed_form_for_other_devices_gives_the_same(monkeypatch):
    rnn, x = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), carry(*batch(4))
    y, states = rnn(x)
    monkeypatch.setattr(recurrent, "_on_padded_rows", recurrent._on_packed_rows)
    packed, packed_states = rnn(x)
    assert_close(plain((y.sum(1), states)), plain((packed.sum(1), packed_states)))

"""On tensors large enough to be sliced, the padding is still left out, and is not copied."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.core import tails
from robust_sb.ragged.rules import recurrent
from robust_sb.ragged.tensor import plain
from tests.ragged.programs import verdict
from tests.swap.support import Apply, assert_rows_equal_alone, batch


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

"""The audit, and the rungs that it sends a module down."""

import copy
import random
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torchaudio
from speechbrain.processing.features import GlobalNorm
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import robust_sb
from robust_sb import carry
from robust_sb.ragged.tensor import plain
from tests.processes import in_two_processes
from tests.swap.support import SIZES, Apply, Residual, assert_rows_equal_alone, batch, counts_of


def aware(module, **options):
    return robust_sb.convert(module, length_aware=True, **options)


def by_size(x):
    return x - x.sum(1, keepdim=True) / x.size(1)


def ramp(x):
    return x * torch.linspace(0, 1, int(x.size(1)))[:, None]


class Normed(nn.Module):
    def __init__(self, inner=None, own=lambda x: x):
        super().__init__()
        self.norm, self.inner, self.own = nn.BatchNorm1d(4), inner or nn.Identity(), own

    def forward(self, x):
        return self.own(self.inner(self.norm(x.mT).mT))


def test_only_the_module_at_fault_goes_row_by_row_and_is_named_once(caplog):
    model = Normed(nn.Sequential(Residual(), Apply(by_size)))
    stock, (x, lengths) = copy.deepcopy(model).eval(), batch(4)
    for _ in range(2):
        assert_rows_equal_alone(aware(model.eval())(carry(x, lengths)), stock, x)
        assert len(caplog.messages) == 1
        said = caplog.messages.pop()
        caplog.clear()
        assert said.startswith("inner.1 (Apply) runs row by row") and "test_ladder.py" in said
    runs = robust_sb.plan_conversion(model).runs
    assert [path for path, way in runs.items() if way != "batched"] == ["inner.1"]
    model.train()(carry(x, lengths))
    assert model.norm.num_batches_tracked == 1 and model.norm.running_mean.isfinite().all()


def test_what_cannot_run_row_by_row_goes_stocks_way_with_a_warning_or_an_error(caplog):
    stock, (x, lengths) = Normed(own=by_size), batch(4, fill=0)
    model = aware(copy.deepcopy(stock))
    assert_close(plain(model(carry(x, lengths))), stock(x))
    assert_close(model.state_dict(), stock.state_dict())
    assert "Normed runs on the padded batch" in caplog.text and "of its own" in caplog.text
    assert_rows_equal_alone(model.eval()(carry(x, lengths)), stock.eval(), x)
    with pytest.raises(robust_sb.InexactError, match="statistics across the rows"):
        aware(Normed(own=by_size), strict=True)(carry(x, lengths))


def test_a_loss_over_the_whole_batch_that_no_rule_covers_is_warned_of(caplog):
    loss, (x, lengths) = Apply(lambda x: x.unique().sum()), batch(4, fill=1)
    assert_close(aware(loss)(carry(x, lengths)), x.unique().sum())
    assert "no axis for the rows" in caplog.text and "`unique`" in caplog.text


def test_scalars_beside_rows_that_run_alone_are_the_whole_batchs(caplog):
    def with_losses(x):
        return ramp(x), x[:, 0].square().sum(), x[:, 0].square().mean(), x[:, 0, 0].squeeze()

    x, lengths = batch(4)
    y, *losses = aware(Apply(with_losses))(carry(x, lengths))
    assert_close(plain(losses), list(with_losses(x)[1:]))
    assert_rows_equal_alone(y, ramp, x)
    assert "no axis for the rows from the padded batch" in caplog.text


def test_a_module_that_a_ragged_tensor_breaks_still_runs():
    def picky(x):
        assert type(x) is torch.Tensor
        return x.flip(1)

    x, lengths = batch(4)
    assert_rows_equal_alone(aware(Apply(picky))(carry(x, lengths)), picky, x)
    with pytest.raises(ZeroDivisionError):
        aware(Apply(lambda x: 1 / 0))(carry(x, lengths))


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.dropout, self.calls = Normed(), nn.Dropout(0.5), 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.draws = random.random(), torch.rand(1, generator=self.generator)
        self.auxiliary = x.square().mean()
        return self.dropout(self.block(x))


def test_an_audit_leaves_no_trace():
    stock, (x, lengths), seen = Busy(), batch(4, fill=0), []
    model, after = aware(copy.deepcopy(stock)), []
    model.block.register_forward_hook(lambda *_: seen.append(1))
    for module, given in (stock, x), (model, carry(x, lengths)):
        random.seed(0), torch.manual_seed(0)
        module(given)
        after.append(
            (module.calls, module.draws, module.block.norm.num_batches_tracked, torch.rand(1))
        )
    assert_close(*after)
    assert seen == [1] and all(m.training for m in model.modules())
    assert_close(model.auxiliary, x[x != 0].square().mean())
    assert all(weight.grad is None for weight in model.parameters())


def test_audits_grow_rare_and_still_find_what_is_wrong_at_some_lengths_only():
    shortest = threading.local()  # An audit's copy of the function shares this.

    def sometimes(x):
        shortest.runs += len(x) > 1
        return x if int(x.size(1)) > 3 else 2 * x

    model = aware(Apply(sometimes))
    extra = []
    for _ in range(100):
        shortest.runs = -1
        model(carry(*batch(4)))
        extra.append(shortest.runs)
    assert [call for call, runs in enumerate(extra, 1) if runs] == [1, 3, 9, 27, 81]
    x, lengths = batch(4, sizes=(20, 3))
    assert_rows_equal_alone(model(carry(x, lengths)), sometimes, x, (20, 3))


def test_code_that_only_training_runs_is_audited_too():
    class Scaled(nn.Module):
        def forward(self, x):
            return ramp(x) if self.training else x

    x, lengths = batch(4)
    assert_rows_equal_alone(aware(Scaled())(carry(x, lengths)), ramp, x)


def test_a_hand_written_batch_norm_keeps_its_batch_in_training(caplog):
    class Centre(nn.Module):
        def forward(self, x):
            return x - x.mean((0, 1)) * self.training

    x, lengths = batch(4)
    mean = x.nanmean((0, 1))
    assert_rows_equal_alone(aware(Centre())(carry(x, lengths)), lambda row: row - mean, x)
    assert not caplog.messages


def test_code_that_draws_in_eval_mode_is_said_to_be_unaudited_even_if_strict(caplog):
    model = aware(Apply(lambda x: x + torch.randn_like(x)), strict=True).eval()
    assert counts_of(model(carry(*batch(4)))) == list(SIZES)
    assert "cannot be audited: it draws at random" in caplog.text


def test_rows_that_see_each_other_stay_together_and_outside_a_recipe_that_is_said(caplog):
    model, (x, lengths) = aware(Apply(lambda x: x / x.abs().max())).eval(), batch(4)
    peak = x.nan_to_num().abs().max()
    assert_rows_equal_alone(model(carry(x, lengths)), lambda row: row / peak, x)
    assert "mixes the rows of a batch" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_coarse_rounding_is_not_a_fault(dtype, caplog):
    model = aware(nn.Sequential(*(Residual(64) for _ in range(3)), Apply(lambda x: x.float())))
    with torch.autocast("cpu", dtype):
        model(carry(*batch(64))).sum().backward()
    assert not caplog.messages and all(w.grad.isfinite().all() for w in model.parameters())


def test_a_row_that_is_too_short_is_extended_and_later_layers_still_learn():
    model = aware(nn.Sequential(Apply(lambda x: x.mT), nn.Conv1d(4, 4, 5), nn.Conv1d(4, 4, 1)))
    x, lengths = batch(4, sizes=(2, 20))
    with torch.autocast("cpu", torch.bfloat16):
        y = model(carry(x, lengths))
        assert_close(plain(y)[:1, :, :1], plain(model(carry(x[:1, :2], [1.0]))))
    y.sum().backward()
    assert counts_of(y, 2) == [1, 16] and all(w.grad.any() for w in model.parameters())


def test_kaldis_filterbank_takes_a_row_under_its_window():
    def fbank(x):
        return torch.stack([torchaudio.compliance.kaldi.fbank(row[None]) for row in x])

    x, lengths = batch(sizes=(1600, 171))
    y = aware(Apply(fbank))(carry(x, lengths))
    assert counts_of(y) == [8, 1] and y.isfinite().all()
    assert_close(plain(y)[:1], fbank(x[:1]))


@dataclass
class Output:
    states: torch.Tensor


class Coder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.block, self.function = Residual(), function

    def encode(self, x):
        return self.function(self.block(x))

    def other(self, x):
        return Output(self.encode(x))

    def forward(self, inputs):
        return {"y": [self.encode(inputs["x"][0])]}


@pytest.mark.parametrize("function", [lambda x: x.mean(1), by_size])
def test_a_dict_and_any_method_take_a_ragged_tensor(function):
    stock, (x, lengths) = Coder(function), batch(4)
    model, ragged = aware(copy.deepcopy(stock)), carry(x, lengths)
    given = {"x": [ragged]}
    assert_rows_equal_alone(model(UserDict(given))["y"][0], stock.encode, x)
    for y in model(given)["y"][0], model.forward(given)["y"][0], model.other(ragged).states:
        assert_rows_equal_alone(y, stock.encode, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_whose_forward_calls_encode_still_scripts():
    class Scripted(Residual):
        def encode(self, x):
            return self.conv(x)

        def forward(self, x):
            return self.encode(x)

    model, x = aware(Scripted()), torch.randn(1, 4, 9)
    assert_close(torch.jit.script(model)(x), model.conv(x))


class Takes(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


@pytest.mark.parametrize("finish", [lambda x: x, ramp], ids=["batched", "row by row"])
@pytest.mark.parametrize("case", ["queries", "gains", "table", "state", "features"])
def test_other_arguments_are_dealt_out_as_the_call_shows_and_not_by_size(case, finish, caplog):
    sizes, attention = (12, 7, 4), nn.MultiheadAttention(4, 2, batch_first=True)
    other, function, own = {
        "queries": (
            torch.randn(3, 12, 4),
            lambda x, queries: attention(queries, finish(x), x)[0],
            lambda queries, row: queries[row : row + 1],
        ),
        "gains": (
            [1.0, 0.5, 3.0],
            lambda x, gains: finish(x) * torch.tensor(gains)[:, None, None],
            lambda gains, row: [gains[row]],
        ),
        "table": (torch.randn(3, 4), lambda x, t: finish(x) * t.sum(0), lambda table, row: table),
        "state": (
            torch.randn(2, 3, 4),
            lambda x, state: finish(x) + state.sum(0)[:, None],
            lambda state, row: state[:, row : row + 1],
        ),
        "features": (
            torch.randn(3, 12),
            lambda x, pitch: finish(x) * pitch[..., None],
            lambda pitch, row: pitch[row : row + 1, : sizes[row]],
        ),
    }[case]
    x, lengths = batch(4, sizes=sizes)
    y = plain(aware(Takes(function)).eval()(carry(x, lengths), other))
    for row, size in enumerate(sizes):
        alone = function(x[row : row + 1, :size], own(other, row))[0]
        assert_close(y[row, : len(alone)], alone)
    assert len(caplog.messages) == (finish is ramp)


def test_a_module_may_hand_its_work_to_threads_and_threads_may_share_a_module():
    def in_threads(x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda f: f(x), [lambda x: x.flip(1), lambda x: x.mean(1, True)]))

    model = aware(Apply(in_threads), strict=True).eval()
    batches = [(sizes, *batch(4, sizes=sizes)) for sizes in [(9, 3), (4, 9, 7), (2, 5)] * 2]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda each: model(carry(*each[1:])), batches))
    for y, (sizes, x, _) in zip(outputs, batches, strict=True):
        assert_rows_equal_alone(y, in_threads, x, sizes)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("way", ["nested", "save_on_cpu", "reentrant"])
def test_checkpoints_recompute_with_the_lengths(way, inside):
    block, (x, lengths) = Residual(), batch(4)

    def steps(x):
        return block(x.flip(1) if inside else x[:, 1:]).mean(1, True) * x

    def saving(x):
        if way == "nested":
            inner = lambda x: checkpoint(steps, x * 1, use_reentrant=False)  # noqa: E731
            return checkpoint(inner, x, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(steps, x, use_reentrant=way == "reentrant")

    x.requires_grad_()
    for row, size in enumerate(SIZES):
        steps(x[row : row + 1, :size]).square().sum().backward()
    expected, x.grad, block.conv.weight.grad = (x.grad, block.conv.weight.grad), None, None
    aware(block)
    (aware(Apply(saving)) if inside else saving)(carry(x, lengths)).square().sum().backward()
    assert_close((x.grad, block.conv.weight.grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", ["compiled first", "converted first"])
@pytest.mark.parametrize("name", ["ours", "torch's", "own"])
def test_a_compiled_module_takes_a_ragged_tensor(name, order):
    torch.compiler.reset()
    stock = {
        "ours": lambda: robust_sb.Conv1d(4, 3, in_channels=4, stride=2),
        "torch's": lambda: nn.Sequential(nn.Softmax(1), nn.Linear(4, 4)),
        "own": Residual,
    }[name]()
    model, (x, lengths) = copy.deepcopy(stock), batch(4)
    if order == "compiled first":
        model = aware(torch.compile(model, backend="eager"))
    else:
        model = torch.compile(aware(model), backend="eager")
    y = model(carry(x, lengths))
    assert_rows_equal_alone(y, stock, x)
    assert counts_of(y) == [stock(x[:1, :size]).size(1) for size in SIZES]


class Talking(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := torch.ones(()))
        return by_size(x) * total


def in_each_process(rank):
    x, lengths = batch(4, sizes=[(9, 3, 5, 6), (9, 9, 9, 2)][rank], fill=0)
    norm = GlobalNorm(length_dim=1)
    for inner in Apply(by_size), Talking(), norm, "compiled":
        model = nn.Sequential(Apply(ramp) if inner == "compiled" else inner, Residual())
        model = torch.compile(model, backend="eager") if inner == "compiled" else model
        wrapped = aware(DistributedDataParallel(model))
        for step in range(3):  # The second rank has padding, and so an audit, only at the end.
            wrapped(carry(x, lengths if step >= 2 * rank else [1] * 4)).sum().backward()
        gradient = next(model.parameters()).grad
        dist.all_reduce(total := gradient.clone())
        assert_close(total, 2 * gradient)
    assert norm.step_count == 3


def test_every_rank_makes_the_same_collective_calls_whatever_its_rows_and_audits(tmp_path):
    in_two_processes(in_each_process, tmp_path)

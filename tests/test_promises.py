"""Every class against the promises: drop-in, any length, any batch, nothing silent."""

import re

import numpy
import pytest
import torch
from torch.jit.frontend import FrontendError
from torch.testing import assert_close

import robust_sb
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES, INVARIANT, TAKE_LENGTHS

every_case = pytest.mark.parametrize("name", CASES)
invariant_cases = pytest.mark.parametrize("name", INVARIANT)


def output_and_gradients(case, model, x, lengths=None):
    torch.manual_seed(1)  # The same dropout and pooling noise for both packages.
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = case.run(model, x, lengths)
    (y * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)).sum().backward()
    gradients = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    return {"output": y, **({} if x.grad is None else {"input": x.grad}), **gradients}


def tolerance(name):
    """Decibels run to 100, so float rounding is coarser there."""
    return 1e-3 if name == "STFT" else 1e-4


@every_case
def test_same_seed_gives_stocks_weights_and_checkpoints_load_both_ways(name):
    stock, ours = CASES[name].build("speechbrain"), CASES[name].build(length_aware=True)
    assert isinstance(ours, type(stock))
    assert type(ours).__name__ == type(stock).__name__
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(stock.state_dict(), strict=True)


@every_case
@pytest.mark.parametrize("training", [False, True])
def test_defaults_give_stocks_outputs_and_gradients_on_long_input(name, training, device):
    case = CASES[name]
    stock, ours = (model.to(device).train(training) for model in case.pair())
    x = case.input(3, case.sizes[0]).to(device)
    expected = output_and_gradients(case, stock, x)
    assert_close(output_and_gradients(case, ours, x), expected, rtol=1e-4, atol=1e-4)


@every_case
@pytest.mark.parametrize("fallback", ["zeros", "replicate"])
def test_converted_model_trains_from_one_frame_up(name, fallback, device):
    case = CASES[name]
    model = robust_sb.convert(case.pair()[0], fallback).to(device).train()
    for size in sorted(case.sizes)[:-2] if fallback == "zeros" else (1, 3):
        for batch in (1, 2) if size == 1 else (1,):
            results = output_and_gradients(case, model, case.input(batch, size).to(device))
            assert all(value.isfinite().all() for value in results.values()), size
    assert all(value.isfinite().all() for value in model.state_dict().values())


@invariant_cases
def test_rows_and_gradients_are_the_same_in_a_batch_with_nan_in_its_padding(name, device):
    case = CASES[name]
    _, model = case.pair(length_aware=True)
    x, lengths = case.batch()
    assert_batch_invariant(
        model.to(device),
        x.to(device),
        lengths.to(device),
        run=case.run,
        time_dim=case.time_dim,
        fill=float("nan"),
        atol=tolerance(name),
    )


@invariant_cases
@torch.no_grad()
def test_rows_of_a_batch_equal_stock_alone_wherever_stock_runs(name, device):
    case = CASES[name]
    stock, ours = (m.to(device) for m in case.pair(length_aware=True, fallback="replicate"))
    x, lengths = (tensor.to(device) for tensor in case.batch())
    batched = case.run(ours, x, lengths)
    compared = 0
    for row, size in enumerate(case.sizes):
        try:
            alone = case.run(stock, x[row : row + 1].narrow(case.time_dim, 0, size), None)[0]
        except RuntimeError:
            continue
        if alone.isfinite().all():
            own = batched[row][tuple(slice(n) for n in alone.shape)]
            assert_close(own, alone, rtol=0, atol=tolerance(name))
            compared += 1
    assert compared >= 4


@invariant_cases
def test_an_empty_row_is_finite_and_leaves_its_batch_mates_alone(name, device):
    case = CASES[name]
    model, size = case.pair(length_aware=True)[1].to(device), case.sizes[0]
    x, lengths = case.input(3, size), torch.tensor([1.0, 0.0, (size // 2) / size])
    x, lengths = x.to(device), lengths.to(device)
    checked = {"run": case.run, "time_dim": case.time_dim, "atol": tolerance(name)}
    assert_batch_invariant(model, x, lengths, fill=float("nan"), **checked)
    results = output_and_gradients(case, model.train(), x, lengths)
    assert all(value.isfinite().all() for value in results.values())
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize(
    "name", [n for n in CASES if hasattr(CASES[n].build(), "forward_with_lengths")]
)
@torch.no_grad()
def test_forward_with_lengths_gives_each_row_its_own_output_and_length(name, device):
    case = CASES[name]
    model = case.pair(length_aware=True)[1].to(device)
    x, lengths = case.batch()
    y, y_lengths = model.forward_with_lengths(x.to(device), lengths.tolist())
    for row, size in enumerate(case.sizes):
        clip = x[row : row + 1].narrow(case.time_dim, 0, size).to(device)
        alone = model.forward_with_lengths(clip, [1.0])[0]
        count = round(float(y_lengths[row]) * y.size(case.time_dim))
        own = y[row : row + 1].narrow(case.time_dim, 0, count)
        assert_close(own, alone, rtol=0, atol=tolerance(name))


@invariant_cases
@torch.no_grad()
def test_a_model_that_gets_lengths_says_nothing_but_its_fallback(name, caplog):
    case = CASES[name]
    case.run(case.pair(length_aware=True)[1], *case.batch())
    others = [line for line in caplog.messages if "SpeechBrain needs" not in line]
    assert [line for line in others if not line.startswith("masknet (Dual_Path_Model) runs")] == []


@pytest.mark.parametrize("name", [n for n in INVARIANT if CASES[n].run in TAKE_LENGTHS])
@pytest.mark.parametrize("length_aware", [False, True])
@torch.no_grad()
def test_lengths_may_be_on_the_host_or_a_list_or_an_array(name, length_aware, device):
    case = CASES[name]
    model = case.pair(length_aware=length_aware)[1].to(device)
    x, lengths = case.input(2, case.sizes[0]).to(device), torch.tensor([1.0, 0.6])
    results = []
    for given in lengths.to(device), lengths, [1.0, 0.6], numpy.array([1.0, 0.6]):
        torch.manual_seed(1)
        results.append(case.run(model, x, given))
    assert_close(results[1:], results[:1] * 3)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["autocast", "cast"])
@torch.no_grad()
@pytest.mark.slow
def test_half_precision_works_wherever_stocks_does(name, dtype, how, device):
    case = CASES[name]
    x, lengths = case.input(2, case.sizes[0]).to(device), torch.tensor([1.0, 0.6], device=device)
    if how == "cast":
        x = x.to(dtype)

    def run(model, lengths):
        model.to(device)
        if how == "cast":
            torch.nn.Module.to(model, dtype)
        with torch.autocast(device.type, dtype, enabled=how == "autocast"):
            return case.run(model, x, lengths)

    stock, ours = case.pair(length_aware=True)
    # Lengths give these float32 in stock too: one by its mask, and one by packing its rows.
    try:
        expected = run(stock, lengths if "hypermixing" in name or name == "LSTM" else None)
    except (RuntimeError, ValueError):
        pytest.skip("Stock does not run in this type.")
    found = run(ours, lengths)
    assert found.dtype == expected.dtype
    assert bool(found[0].isfinite().all()) or not bool(expected[0].isfinite().all())


@every_case
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_what_scripts_in_stock_scripts_here(name):
    case = CASES[name]
    stock, ours = case.pair(length_aware=True)
    x = case.input(2, case.sizes[0])
    try:
        expected = case.run(torch.jit.script(stock), x, None)
    except (RuntimeError, FrontendError, torch.jit.Error) as error:
        pytest.skip(f"Stock does not script: {type(error).__name__}.")
    except (OSError, TypeError, AttributeError) as error:
        if not re.search("Failed to get source|not a valid constant|'WeightNorm'", str(error)):
            raise
        pytest.skip("Stock holds something that TorchScript cannot read.")
    assert_close(case.run(torch.jit.script(ours), x, None), expected, rtol=0, atol=tolerance(name))


@every_case
def test_unknown_fallback_is_refused_at_construction(name):
    with pytest.raises(ValueError, match="'zeros' or 'replicate', not 'mirror'"):
        CASES[name].build(fallback="mirror")

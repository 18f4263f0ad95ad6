"""Each operator gives a row what it gives that row alone, with NaN in the padding."""

from unittest import mock

import pytest
import torch

import robust_sb
from robust_sb.audit.verdict import Rung, record_of
from robust_sb.ragged import dispatch
from tests.ragged.operators import BY_ROW, BY_RULE, DOUBTFUL, MOVING, STEPS, UNSEEN, Weights
from tests.ragged.programs import Program, differences, padded, verdict

BATCHES = {"unequal sizes": ([12, 7, 4], 4, 12), "equal sizes": ([6, 3, 4, 6, 5, 4], 6, 6)}
BATCHES["no full row"] = [5, 9], 2, 11
every_batch = pytest.mark.parametrize("batch", BATCHES)


def compared(name, batch, as_module, device="cpu", **options):
    counts, width, size = BATCHES[batch]
    weights = Weights(width).to(device, torch.float64)
    run = Program([name], weights)
    if as_module:
        robust_sb.convert(run, length_aware=True, strict=True)
    x = padded(counts, width, size, **options).to(device)
    return differences(run, Program([name], weights), x, counts, weights)


@every_batch
@pytest.mark.parametrize("name", BY_RULE | BY_ROW)
def test_a_recipes_own_code_is_exact_and_a_rule_keeps_it_batched(name, batch, caplog):
    with mock.patch.object(dispatch, "run_by_row", wraps=dispatch.run_by_row) as by_row:
        assert compared(name, batch, as_module=False) == []
    assert not caplog.messages
    assert by_row.called == (name in BY_ROW)


@pytest.mark.parametrize("name", [*BY_RULE, *BY_ROW, "flip", "roll", "twice", "suffix"])
def test_a_module_passes_its_audit(name, caplog, device):
    if name == "out" and device.type == "gpu":
        pytest.skip("The stand-in cannot resize a tensor.")
    assert compared(name, "unequal sizes", as_module=True, device=device) == []
    assert not caplog.messages


@every_batch
@pytest.mark.parametrize("name", MOVING | DOUBTFUL | UNSEEN)
def test_any_other_module_is_exact_too(name, batch):
    assert compared(name, batch, as_module=True, fill=3) == []


@pytest.mark.parametrize("name", MOVING | DOUBTFUL)
def test_as_a_recipes_own_code_those_give_stocks_result_and_name_the_line(name, caplog):
    weights, x = Weights(4), padded([12, 7, 4], 4, fill=0, dtype=torch.float32)
    y = STEPS[name](robust_sb.carry(x, [1, 7 / 12, 4 / 12]), weights)
    torch.testing.assert_close(y.tolist(), STEPS[name](x, weights).tolist())
    assert "operators.py:" in caplog.messages[0] and "robust_sb.carry" in caplog.messages[0]
    with pytest.raises(robust_sb.InexactError, match=r"operators\.py:"):
        STEPS[name](robust_sb.carry(x, [1, 7 / 12, 4 / 12], strict=True), weights)


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_no_random_program_is_wrong_in_silence(first):
    verdicts = [verdict(seed) for seed in range(first, first + 20)]
    assert [program for outcome, program in verdicts if outcome == "silent"] == []
    assert sum(outcome == "exact" for outcome, _ in verdicts) > 10


def test_an_instance_norms_running_statistics_are_the_mean_of_the_rows_own():
    norm, counts = torch.nn.InstanceNorm1d(4, momentum=1.0, track_running_stats=True), [12, 7, 4]
    x = padded(counts, 4, dtype=torch.float32)
    norm(robust_sb.carry(x, torch.tensor(counts) / 12).mT)
    moments = [torch.stack(torch.var_mean(row[:n], 0)) for row, n in zip(x, counts, strict=True)]
    found = torch.stack([norm.running_var, norm.running_mean])
    torch.testing.assert_close(found, torch.stack(moments).mean(0))


def test_a_leak_that_a_saturated_output_hides_from_junk_is_found_in_the_real_padding():
    names, counts = ["fifth frame", "transformer", "last three"], [1, 5, 5, 4]
    for seed in range(3):
        torch.manual_seed(seed)
        weights = Weights(2).double()
        run = robust_sb.convert(Program(names, weights), length_aware=True)
        x = padded(counts, 2, fill=7)
        assert differences(run, Program(names, weights), x, counts, weights) == []


def test_attention_with_no_mask_keeps_the_ragged_tensor_even_if_no_output_shows_the_padding():
    block = torch.nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True)
    torch.nn.init.zeros_(block.norm2.weight)  # As if it were saturated.
    x = robust_sb.carry(padded([6, 3], 2, fill=0, dtype=torch.float32), [1, 0.5])
    robust_sb.convert(block, length_aware=True)(x)
    assert [state.rung for state in record_of(block).audits.values()] == [Rung.RAGGED]

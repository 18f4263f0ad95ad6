"""The idioms of other toolkits are exact and batched, and a warning names the line at fault."""

import copy
import inspect
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.ragged.tensor import plain
from robust_sb.swap.given import takes_lengths
from tests.audit import idioms
from tests.audit.idioms import BATCHED, WIDTH
from tests.swap.support import Apply, assert_rows_equal_alone, batch


def called(model, x, sizes):
    """The first output. A model that takes no counts gets them on its input, if it is padded."""
    if takes_lengths(type(model)):
        return model(x, torch.tensor(sizes))[0]
    return model(carry(x, num_frames=sizes) if len(sizes) > 1 else x)


def alone(model):
    return lambda x: called(model, x, [x.size(1)])


def aware(model, **options):
    return robust_sb.convert(copy.deepcopy(model), length_aware=True, **options)


def draws(count, least):
    dice = random.Random(0)
    yield [40, 32, 16]  # Round lengths, with which nothing shows.
    for _ in range(count):
        yield [dice.choice([37, 40]), *(dice.randint(least, 37) for _ in range(2))]


@pytest.mark.parametrize("name", BATCHED)
def test_it_is_exact_and_stays_batched(name, caplog):
    stock = BATCHED[name]().eval()
    model = aware(stock, strict=True)
    for sizes in draws(5, least=9):
        x = batch(WIDTH, sizes=sizes, fill=0)[0]
        assert_rows_equal_alone(called(model, x, sizes), alone(stock), x, sizes)
    assert not caplog.messages
    assert set(robust_sb.plan_conversion(model).runs.values()) == {"batched"}


@pytest.mark.parametrize("name", ["true division", "checkpoint", "expanded window"])
def test_its_gradients_are_those_of_the_rows_alone(name):
    stock, sizes = BATCHED[name]().eval(), [37, 13, 22]
    model, x = aware(stock), batch(WIDTH, sizes=sizes, fill=0)[0]
    y = plain(called(model, x, sizes))
    rows = [alone(stock)(x[row : row + 1, :size])[0] for row, size in enumerate(sizes)]
    sum(own.square().sum() for own in rows).backward()
    sum(y[row, : len(own)].square().sum() for row, own in enumerate(rows)).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", BATCHED)
def test_a_row_of_one_frame_is_what_it_is_alone_and_later_batches_stay_batched(name):
    model = aware(BATCHED[name]().eval(), strict=True)
    for sizes in [40, 1], [37, 3, 20], [40, 33, 13], [2, 1]:
        x = batch(WIDTH, sizes=sizes, fill=0)[0]
        assert_rows_equal_alone(called(model, x, sizes), alone(model), x, sizes)
    assert set(robust_sb.plan_conversion(model).runs.values()) == {"batched"}


def test_a_subsampled_mask_gives_each_rows_count_and_keeps_padding_from_a_batch_norm(caplog):
    stock, sizes = idioms.Conformer(), [40, 15, 26]
    model, x, seen = aware(stock), batch(WIDTH, sizes=sizes, fill=0)[0], []
    stock.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    counts = [stock(x[i : i + 1, :n], torch.tensor([n]))[1].item() for i, n in enumerate(sizes)]
    model.norm.momentum = 1
    assert model(x, torch.tensor(sizes))[1].tolist() == counts
    found = model.norm.running_var, model.norm.running_mean
    assert_close(found, torch.var_mean(torch.cat(seen, 1), 1))
    model(x, torch.tensor([40, 1, 1]))[0].square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert not caplog.messages


def test_cached_shapes_do_not_reach_another_batch_in_a_recipes_own_code():
    idioms.stacked_shape.cache_clear()
    for sizes in [9, 9, 9], [9, 4, 6], [9, 7, 2], [9, 9, 9], [9, 3, 8]:
        x, forward = batch(WIDTH, sizes=sizes)[0], idioms.Rearranging().forward
        assert_rows_equal_alone(forward(carry(x, num_frames=sizes, strict=True)), forward, x, sizes)


def test_a_size_is_still_the_key_of_its_number():
    assert {24: "found"}[carry(*batch(WIDTH)).size(1)] == "found"


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + [text in line for line in lines].index(True)},"


def by_int(x):
    half = int(x.size(1) / 2)
    return x * torch.ones(half).sum()


def by_numpy(x):
    mean = x.numpy().mean(1, keepdims=True)
    return x - torch.from_numpy(mean)


def after_a_harmless_doubt(x):
    x = x + x.as_strided(x.shape, x.stride())
    return x / len(range(x.size(1)))  # At fault.


@pytest.mark.parametrize(
    ("model", "text", "advice"),
    [
        (idioms.Downsample(), "if missing", "always pad by `-size % multiple`."),
        (Apply(by_int), "half = ", "which int() and float() do not."),
        (Apply(by_numpy), "x.numpy", "Keep them in torch."),
        (idioms.Standardised(1, by_row=True), "x.sum", "knows each row's own count."),
        (Apply(after_a_harmless_doubt), "At fault", "another result)."),
    ],
)
def test_a_warning_names_the_line_at_fault_with_advice_that_fits(model, text, advice, caplog):
    x, lengths = batch(WIDTH, fill=0)
    assert_rows_equal_alone(aware(nn.Sequential(model))(carry(x, lengths)), model, x)
    (said,) = caplog.messages
    assert line_with(text, getattr(model, "function", model.forward)) in said
    assert said.endswith(advice)


def test_code_in_a_module_that_is_not_converted_is_not_told_to_move(caplog):
    Apply(lambda x: x.flip(1))(carry(*batch(WIDTH)))
    assert "robust_sb.convert" in caplog.text and "Move" not in caplog.text


def test_nobody_is_told_to_derive_a_class_of_torchs(caplog):
    robust_sb.convert([nn.Conv1d(2, 2, 3, padding_mode="reflect"), nn.ReflectionPad1d(2)])
    assert not caplog.messages


def test_a_module_that_crops_its_own_mask_keeps_stocks_result_and_says_so(caplog):
    class Cropping(nn.Module):
        def forward(self, x, mask):
            half = x.size(1) // 2
            return (x[:, :half] * mask[:, :half, None]).sum(1)

    x, lengths = batch(WIDTH, fill=0)
    mask = torch.arange(24) < (lengths * 24).round()[:, None]
    assert_close(aware(Cropping())(x, mask), Cropping()(x, mask))
    assert "crops its own mask" in caplog.text

"""Foreign models are exact, stay batched, and train with no padding in any statistic."""

import pytest
import torch
from torch.testing import assert_close

import robust_sb
from robust_sb.ragged.tensor import plain
from tests.ragged.models import MODELS, FloatOperators

every_model = pytest.mark.parametrize("name", MODELS)
COUNTS = [60, 23, 41, 34]


def built(name):
    case = MODELS[name]
    stock = case.build()
    for norm in stock.modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            norm.running_mean.normal_()
    (ours := case.build()).load_state_dict(stock.state_dict())
    return case, stock, robust_sb.convert(ours, length_aware=True, strict=True)


def padded(case, counts, size, fill):
    x = case.input(size, len(counts))
    for row, count in enumerate(counts):
        x[row].narrow(case.dim - 1, count, size - count).fill_(fill)
    return x


def start_of(y, like):
    return plain(y)[tuple(map(slice, like.shape))]


@every_model
def test_each_row_gets_what_it_gets_alone_at_no_more_than_four_times_the_operators(name, caplog):
    case, stock, ours = built(name)
    counts = [n * case.scale for n in COUNTS]
    x = padded(case, counts, counts[0], 9)
    y = case.run(ours.eval(), x, counts)
    for row, count in enumerate(counts):
        alone = case.run(stock.eval(), x[row : row + 1].narrow(case.dim, 0, count), [count], False)
        assert_close(start_of(plain(y)[row : row + 1], alone), alone, rtol=1e-3, atol=1e-4)
    with FloatOperators() as counted:  # The second call has no audit.
        case.run(ours, x, counts)
    with FloatOperators() as theirs:
        case.run(stock, x, counts, False)
    assert counted.count <= 4 * theirs.count
    assert not caplog.messages


@pytest.mark.parametrize("name", [name for name in MODELS if "Conformer" not in name])
def test_padded_rows_train_as_stock_does_on_the_same_rows_without_padding(name, caplog):
    case, stock, ours = built(name)
    size = 37 * case.scale
    x = padded(case, [size] * 3, 50 * case.scale, torch.nan).requires_grad_()
    results = []
    for model, given in (stock, x.narrow(case.dim, 0, size)), (ours, x):
        y = case.run(model, given, [size] * 3, model is ours)
        y = start_of(y, results[0]["output"]) if results else y
        (y * torch.linspace(-1, 1, y.numel()).view(y.shape)).sum().backward()
        gradients = {
            f"{key}.grad": w.grad for key, w in model.named_parameters() if w.grad is not None
        }
        results.append({"output": y, **gradients, **dict(model.named_buffers())})
    assert_close(results[1], results[0], rtol=2e-3, atol=2e-3)
    assert not caplog.messages


def test_so_does_torchaudios_conformer_which_wants_one_row_to_fill_the_batch():
    case, _, model = built("torchaudio Conformer")
    norm, seen = model.conformer_layers[0].conv_module.sequential[3], []
    norm.running_mean.zero_()
    norm.register_forward_pre_hook(lambda _, args: seen.append(plain(args[0])))
    case.run(model, padded(case, COUNTS, 60, torch.nan), COUNTS).sum().backward()
    own = torch.cat([row[:, :count] for row, count in zip(*seen, COUNTS, strict=True)], 1)
    assert_close(norm.running_mean, own.mean(1) / 10)
    assert_close(norm.running_var, 0.9 + own.var(1) / 10)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())

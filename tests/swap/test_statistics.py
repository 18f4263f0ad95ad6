"""In training, padding reaches no output, gradient or running statistic."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from speechbrain.lobes.models.ECAPA_TDNN import TDNNBlock
from speechbrain.nnet import CNN
from speechbrain.nnet import normalization as norms
from speechbrain.nnet.complex_networks.c_normalization import CBatchNorm
from speechbrain.processing.features import InputNormalization
from torch import nn
from torch.testing import assert_close

from robust_sb import carry, convert
from robust_sb.ragged.tensor import plain
from robust_sb.swap.statistics import holds_batch_statistics
from tests.processes import in_two_processes
from tests.swap.support import SIZES, batch
from tests.sync_batch_norm import on_a_cpu
from tests.zoo import CASES, FRONT_END, MODELS, SHAPE, Case, normalise


def by_speaker(model, x, lengths):
    return normalise(partial(model, spk_ids=torch.ones(len(x), 1)), x, lengths)


# Each norm, the shape of a frame, and the time axis.
NORMS = {
    "BatchNorm1d": (lambda: norms.BatchNorm1d(input_size=4), (4,), 1),
    "combine_batch_time": (lambda: norms.BatchNorm1d((4,), combine_batch_time=True), (4,), 1),
    "skip_transpose": (lambda: norms.BatchNorm1d(input_size=4, skip_transpose=True), (4,), 2),
    "BatchNorm2d": (lambda: norms.BatchNorm2d(input_size=4), (3, 4), 1),
    "torch 1d": (lambda: nn.BatchNorm1d(4, momentum=None), (4,), 2),
    "torch 2d": (lambda: nn.BatchNorm2d(4, affine=False), (4, 3), 3),
    "untracked": (lambda: nn.BatchNorm1d(4, track_running_stats=False), (4,), 2),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(4), (4,), 2),
}
WITH_STATISTICS = {
    name: case for name, case in CASES.items() if holds_batch_statistics(case.build())
}
WITH_STATISTICS["ConvolutionFrontEnd"] = Case(
    MODELS + "convolution.ConvolutionFrontEnd", FRONT_END | SHAPE | {"norm": norms.BatchNorm2d}
)
for kind in getattr(InputNormalization, "NORM_TYPES", ("global", "batch", "sentence", "speaker")):
    WITH_STATISTICS[kind] = Case(
        "processing.features.InputNormalization",
        {"norm_type": kind},
        run=by_speaker if kind == "speaker" else normalise,
    )


def end_to_end(x, dim, sizes=SIZES):
    """The rows' own frames as one row."""
    return torch.cat([x[i : i + 1].narrow(dim, 0, n) for i, n in enumerate(sizes)], dim)


def trained(model, x, run):
    """The output, the gradients and the statistics after one step."""
    x = x.clone().requires_grad_()
    y = run(x)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    (y * weights.to(y.device)).sum().backward()
    gradients = {f"{key}.grad": p.grad for key, p in model.named_parameters() if p.grad is not None}
    state = {key: vars(model)[key] for key in ("glob_mean", "glob_std") if key in vars(model)}
    state |= {key: value for key, value in model.state_dict().items() if "drop" not in key}
    return {"output": y, "input": x.grad, **gradients, **state}


def assert_as_on_the_frames_end_to_end(name, device, prepare=lambda call: call):
    build, frame, dim = NORMS[name]
    stock = build().to(device)
    for parameter in stock.parameters():
        parameter.data.normal_()
    ours = convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(*frame)
    x = (3 * x + 20).movedim(1, dim).to(device)
    found = trained(ours, x, lambda x: end_to_end(prepare(ours)(carry(x, lengths, dim)), dim))
    expected = trained(stock, x, lambda x: stock(end_to_end(x, dim)))
    assert_close(plain(found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NORMS)
def test_a_batch_norm_gives_what_stock_gives_on_the_rows_end_to_end(name, device, caplog):
    assert_as_on_the_frames_end_to_end(name, device)
    assert not caplog.messages


@pytest.mark.parametrize("name", list(NORMS)[:-1])
def test_so_it_does_in_the_fixed_shapes_of_a_graph(name):
    with mock.patch("robust_sb.swap.batch_norm.is_capturing", lambda: True):
        assert_as_on_the_frames_end_to_end(name, "cpu")


def test_a_model_with_a_batch_norm_trains_as_one_compiled_graph():
    eager = CASES["TDNNBlock"].build(length_aware=True)
    twin, (x, lengths) = copy.deepcopy(eager), CASES["TDNNBlock"].batch()
    graph = torch.compile(twin, backend="eager", fullgraph=True)
    found = trained(twin, x, lambda x: graph(x, lengths))
    assert_close(found, trained(eager, x, lambda x: eager(x, lengths)), rtol=1e-4, atol=1e-4)


def without_dropout(model):
    for part in model.modules():
        if isinstance(part, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
            part.p = 0.0
    return model.train()


def step(case, model, x, counts, like=None):
    """``trained`` on rows of ``counts`` frames, with the output cut to the shape of ``like``."""
    lengths = counts and (torch.tensor(counts) / x.size(case.time_dim)).to(x.device)

    def run(x):
        torch.manual_seed(1)  # StatisticsPooling adds noise.
        y = case.run(model, x, lengths)
        return y if like is None else y[tuple(slice(n) for n in like.shape)]

    return trained(without_dropout(model), x, run)


@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_a_model_trains_on_padded_rows_as_stock_does_without_the_padding(name, device, caplog):
    case = WITH_STATISTICS[name]
    stock, ours = (model.to(device) for model in case.pair(length_aware=True))
    x, dim = case.input(3, 40).to(device), case.time_dim
    expected = step(case, stock, x.narrow(dim, 0, 24), None)
    x.narrow(dim, 24, 16).fill_(torch.nan)
    found = step(case, ours, x, [24] * 3, like=expected["output"])
    gradient = found["input"]
    assert not gradient.narrow(dim, 24, 16).any()
    assert_close(found | {"input": gradient.narrow(dim, 0, 24)}, expected, rtol=2e-3, atol=2e-3)
    assert not caplog.messages


@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_more_padding_with_garbage_in_it_changes_nothing_in_a_mixed_batch(name, device):
    case = WITH_STATISTICS[name]
    model, dim = case.pair(length_aware=True)[1].to(device).double(), case.time_dim
    tight, _ = batch(*case.frame, fill=0)
    loose = torch.cat([tight, tight], 1)
    for row, size in enumerate(SIZES):
        loose[row, size:] = torch.nan if row % 2 else 1e6
    tight, loose = (x.movedim(1, dim).double().to(device) for x in (tight, loose))
    expected = step(case, copy.deepcopy(model), tight, SIZES)
    found = step(case, model, loose, SIZES, like=expected["output"])
    assert_close(found | {"input": found["input"].narrow(dim, 0, 24)}, expected)


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("counts", [[0, 0], [1, 0]])
def test_one_frame_or_none_in_a_padded_batch_leaves_the_statistics(counts, in_a_graph):
    norm = convert(norms.BatchNorm1d(input_size=4), length_aware=True)
    x = torch.randn(2, 5, 4)
    with mock.patch("robust_sb.swap.batch_norm.is_capturing", lambda: in_a_graph):
        y = norm(x, num_frames=torch.tensor(counts))
    assert_close(y[0, : counts[0]], x[0, : counts[0]], rtol=1e-4, atol=0)
    assert y.isfinite().all()
    assert not norm.norm.running_mean.any() and norm.norm.running_var.eq(1).all()


def test_a_hook_on_speechbrains_norm_sees_the_padded_batch():
    model = convert(nn.Sequential(norms.BatchNorm1d(input_size=4)), length_aware=True)
    shapes = []
    model[0].register_forward_hook(lambda _, args, y: shapes.append((args[0].shape, y.shape)))
    x, lengths = batch(4)
    model(carry(x, lengths))
    assert shapes == [(x.shape, x.shape)]


@pytest.mark.parametrize(
    ("build", "is_training", "said"),
    [
        (lambda: norms.BatchNorm1d((4,), track_running_stats=False), False, "even in eval mode"),
        (lambda: InputNormalization(norm_type="batch"), False, "even in eval mode"),
    ],
)
def test_statistics_that_break_the_promise_are_named(build, is_training, said, caplog):
    model = convert(nn.Sequential(build()), length_aware=True).train(is_training)
    assert plain(model(carry(*batch(4)))).isfinite().all()
    assert said in caplog.text


def test_no_padding_reaches_a_norm_that_is_written_out_in_operators(caplog):
    models = [convert(CBatchNorm(input_size=4), length_aware=True) for _ in range(2)]
    x, lengths = batch(4)
    for model, given in zip(models, (x, x.nan_to_num(0)), strict=True):
        model(carry(given, lengths))
    assert_close(models[0].state_dict(), models[1].state_dict())
    assert models[0].num_batches_tracked == 1 and not caplog.messages


def test_a_norm_that_trains_without_lengths_says_so(caplog):
    norm = convert(norms.BatchNorm1d(input_size=4), length_aware=True)
    norm(torch.randn(3, 4))  # Pooled rows have no padding.
    norm.eval()(torch.randn(3, 9, 4))
    assert not caplog.messages
    norm.train()(torch.randn(3, 9, 4))
    assert "no lengths" in caplog.text


def in_each_process(rank):
    for shares in [
        ((20, 7, 12), (9, 3, 15)),
        ((20, 7, 12), (20, 20, 20)),
        ((20, 7, 12), (0, 0, 0)),
    ]:
        torch.manual_seed(0)
        whole = nn.Sequential(
            CNN.Conv1d(4, 3, in_channels=4), norms.BatchNorm1d(input_size=4), nn.Tanh()
        )
        convert(whole, length_aware=True)
        counts = torch.tensor(shares)
        x = batch(4, sizes=counts.flatten().tolist())[0].unflatten(0, (2, 3))
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))  # As Brain does.
        with on_a_cpu():
            y = plain(synced(carry(x[rank], counts[rank] / 20)))
            y.exp().sum().backward()
        expected = plain(whole(carry(x.flatten(0, 1), counts.flatten() / 20)))
        expected.exp().sum().backward()
        assert_close(y, expected.chunk(2)[rank])
        assert_close(synced.state_dict(), whole.state_dict())
        for own, joint in zip(synced.parameters(), whole.parameters(), strict=True):
            total = torch.zeros_like(own) if own.grad is None else own.grad
            dist.all_reduce(total)
            assert_close(total, joint.grad, rtol=1e-4, atol=1e-4)


def test_sync_batch_norm_in_two_processes_equals_one_norm_over_all_their_frames(tmp_path):
    in_two_processes(in_each_process, tmp_path)


def test_a_pointwise_block_skips_its_padding_and_still_drops_channels_row_by_row():
    block = convert(TDNNBlock(4, 64, 1, 1), length_aware=True)
    x, lengths = torch.randn(2, 4, 10), torch.tensor([1.0, 0.5])
    with mock.patch.object(nn.functional, "conv1d", wraps=nn.functional.conv1d) as convolution:
        block(x, lengths)
    assert [call.args[0].shape for call in convolution.call_args_list] == [(1, 4, 15)]
    if hasattr(block, "dropout"):  # SpeechBrain 1.0.0 has none.
        block.dropout.p = 0.5
        first, second = block(x, lengths).any(2)
        assert (first != second).any()

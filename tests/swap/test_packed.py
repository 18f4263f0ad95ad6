"""Running without the padding: the same results, for less work."""

import copy

import pytest
import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.lobes.models.transformer import Branchformer, Conformer, Transformer
from speechbrain.nnet import attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import robust_sb
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.swap import encoder as packing_costs
from tests.swap.support import assert_rows_equal_alone, batch, counts_of
from tests.zoo import CASES, enliven, padding_mask

SIZES = (40, 17, 33, 17, 20, 39)
ENCODERS = {
    "branchformer": (Branchformer.BranchformerEncoder, {"csgu_linear_units": 32}),
    "linear after conv": (
        Branchformer.BranchformerEncoder,
        {"csgu_linear_units": 32, "use_linear_after_conv": True},
    ),
    "conformer": (Conformer.ConformerEncoder, {"d_ffn": 16}),
    "causal conformer": (Conformer.ConformerEncoder, {"d_ffn": 16, "causal": True}),
    "transformer": (Transformer.TransformerEncoder, {"d_ffn": 16}),
    "1dcnn": (Transformer.TransformerEncoder, {"d_ffn": 16, "ffn_type": "1dcnn"}),
}


@pytest.fixture(params=[0, 1_500_000, 10**12], ids=["no padding", "some groups", "one group"])
def group_cost(request, monkeypatch):
    monkeypatch.setattr(packing_costs, "GROUP_COST", request.param)
    monkeypatch.setattr("robust_sb.lobes.models.transformer.Branchformer.JOINING", request.param)


def build(name, kind="RelPosMHAXL", **options):
    cls, settings = ENCODERS[name]
    stock = enliven(cls(2, nhead=2, d_model=16, attention_type=kind, **settings, **options)).eval()
    return stock, robust_sb.convert(copy.deepcopy(stock), length_aware=True)


def call(model, x, lengths=None, causal=False, kind="RelPosMHAXL"):
    positions = attention.RelPosEncXL(16)(x) if kind == "RelPosMHAXL" else None
    future = Transformer.get_lookahead_mask(x) if causal else None
    return model(x, future, padding_mask(x, lengths), positions)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("kind", ["RelPosMHAXL", "regularMHA"])
def test_outputs_weights_and_gradients_are_stocks_alone(name, kind, group_cost):
    (stock, ours), how = build(name, kind), {"kind": kind, "causal": "causal" in name}
    x, lengths = batch(16, sizes=SIZES)
    y, weights = call(ours, x, lengths, **how)
    assert type(weights) is list and weights[1].shape[-2:] == (40, 40)
    upstream, total = torch.randn(y.shape), 0
    for row, n in enumerate(SIZES):
        alone, its_weights = call(stock, x[row : row + 1, :n], **how)
        assert_close(y[row, :n], alone[0], rtol=0, atol=1e-4)
        assert_close(weights[1][row, ..., :n, :n], its_weights[1][0], rtol=0, atol=1e-4)
        assert not weights[1][row, ..., :n, n:].any()
        ((alone[0] * upstream[row, :n]).sum() + its_weights[1].square().sum()).backward()
        total += (y[row, :n] * upstream[row, :n]).sum() + weights[1][
            row, ..., :n, :n
        ].square().sum()
    total.backward()
    found, expected = ({k: p.grad for k, p in m.named_parameters()} for m in (ours, stock))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith(("conformer-", "transformer-"))])
@torch.no_grad()
def test_every_attention_type_runs_in_several_groups(name, monkeypatch):
    monkeypatch.setattr(packing_costs, "GROUP_COST", 1_500_000)
    case, (x, lengths) = CASES[name], batch(8, sizes=SIZES)
    stock, ours = case.pair(length_aware=True)
    y = case.run(ours, x, lengths)
    assert_rows_equal_alone(y, lambda row: case.run(stock, row, None), x, SIZES)


def multiplications(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["branchformer", "conformer", "transformer"])
@torch.no_grad()
def test_the_work_is_that_of_the_rows_alone(name, monkeypatch):
    monkeypatch.setattr(packing_costs, "GROUP_COST", 0)
    monkeypatch.setattr("robust_sb.swap.packed.is_watched", lambda *_: False)  # The counter hooks.
    (stock, ours), sizes = build(name), (120, 20, 20, 25)
    x, lengths = batch(16, sizes=sizes, fill=0)
    alone = multiplications(lambda: [call(stock, x[:1, :n]) for n in sizes])
    assert 0.8 * alone < multiplications(lambda: call(ours, x, lengths)) < 1.2 * alone
    assert multiplications(lambda: call(stock, x, lengths)) > 2 * alone


def test_a_hook_sees_the_padded_batch_once():
    (stock, ours), shapes = build("branchformer"), []
    ours.layers[1].merge_proj.register_forward_hook(lambda m, args, y: shapes.append(y.shape))
    x, lengths = batch(16, sizes=SIZES)
    assert_rows_equal_alone(call(ours, x, lengths)[0], lambda row: call(stock, row)[0], x, SIZES)
    assert shapes == [x.shape]


def test_a_gap_in_the_mask_is_still_hidden():
    stock, ours = build("transformer", "regularMHA")
    x, mask = torch.randn(1, 6, 16), torch.tensor([[False, True, False, False, False, False]])
    assert_close(ours(x, None, mask)[0], stock(x, None, mask)[0])


def test_hidden_states_come_padded(group_cost):
    try:
        stock, ours = build("conformer", output_hidden_states=True)
    except TypeError:
        pytest.skip("This SpeechBrain has no hidden states.")
    x, lengths = batch(16, sizes=SIZES)
    for layer, y in enumerate(call(ours, x, lengths)[2]):
        assert_rows_equal_alone(y, lambda row, i=layer: call(stock, row)[2][i], x, SIZES)


def test_adapters_and_activation_checkpointing_give_the_gradients_of_the_rows(group_cost):
    adapters = pytest.importorskip("speechbrain.nnet.adapters")
    stock = build("branchformer")[0]
    for layer in stock.layers:
        layer.merge_proj = enliven(adapters.LoRA(layer.merge_proj, rank=2))
        layer.mha_layer.out_proj = enliven(adapters.LoRA(layer.mha_layer.out_proj, rank=2))
    ours = robust_sb.convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(16, sizes=SIZES)
    y = checkpoint(lambda x: call(ours, x, lengths)[0], x, use_reentrant=False)
    sum(y[row, :n, 0].sum() for row, n in enumerate(SIZES)).backward()
    for row, n in enumerate(SIZES):
        call(stock, x[row : row + 1, :n])[0][..., 0].sum().backward()
    found, expected = ({k: p.grad for k, p in m.named_parameters()} for m in (ours, stock))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


GROUPED = {
    "Fbank": (lambda: Fbank(n_mels=8, deltas=True), (), (60000, 900, 2000, 0)),
    "front end": (
        lambda: ConvolutionFrontEnd((2, 20, 40), 2, 1, (2, 2), strides=(2, 2)),
        (40,),
        (21, 500, 30, 0),
    ),
    "CRDNN": (
        lambda: CRDNN(16, cnn_channels=[64, 64], rnn_layers=1, rnn_neurons=4, dnn_neurons=4),
        (16,),
        (12, 300, 20, 0),
    ),
}


@pytest.mark.parametrize("name", GROUPED)
@torch.no_grad()
def test_a_front_end_skips_the_padding_of_short_rows_beside_a_long_one(name, monkeypatch):
    make, frame, sizes = GROUPED[name]
    stock = make().eval()
    ours = robust_sb.convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(*frame, sizes=sizes)
    y = ours(robust_sb.carry(x, lengths))
    assert_rows_equal_alone(y, stock, x, sizes[:3])
    assert counts_of(y) == [stock(x[:1, :n].nan_to_num()).size(1) if n else 0 for n in sizes]
    monkeypatch.setattr("robust_sb.swap.packed.is_watched", lambda *_: False)
    assert multiplications(lambda: ours(x, lengths)) < 0.5 * multiplications(lambda: stock(x))


@pytest.mark.parametrize(("name", "share"), [("TransformerASR", 1.25), ("ECAPA_TDNN", 1.6)])
@torch.no_grad()
def test_another_device_gets_few_more_operators_and_one_more_wait(name, share, device):
    if device.type != "gpu":
        pytest.skip("Only the stand-in counts.")
    from tests.second_device import COUNT

    case, counts = CASES[name], []
    x, lengths = (t.to(device) for t in batch(8, sizes=SIZES, fill=0))
    for model in case.pair(length_aware=True):
        model.to(device)
        COUNT.clear()
        case.run(model, x, lengths)
        counts.append(COUNT.copy())
    assert counts[1]["operators"] <= share * counts[0]["operators"]
    assert counts[1]["syncs"] <= counts[0]["syncs"] + 1


def test_lengths_that_are_changed_in_place_on_a_device_are_read_again(device):
    conv = robust_sb.Conv1d(2, 3, in_channels=2, length_aware=True).to(device)
    x, lengths = torch.ones(2, 10, 2, device=device), torch.ones(2, device=device)
    conv.forward_with_lengths(x, lengths)
    lengths.mul_(0.5)
    assert conv.forward_with_lengths(x, lengths)[1].tolist() == [0.5, 0.5]


@torch.no_grad()
def test_a_container_runs_a_batch_of_mostly_padding_in_groups():
    stock, sizes = Fbank(n_mels=8), (2000, 300000, 900, 5000)
    layers = copy.deepcopy(stock), torch.nn.Tanh()
    x, lengths = batch(sizes=sizes)
    y = LengthsCapableSequential(*layers, length_aware=True)(robust_sb.carry(x, lengths))
    assert_rows_equal_alone(y, lambda row: stock(row).tanh(), x, sizes)
    assert counts_of(y) == [n // 160 + 1 for n in sizes]

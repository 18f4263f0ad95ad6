"""Running without the padding: the same results, for less work."""

import copy

import pytest
import torch
from speechbrain.lobes.models.transformer import Branchformer, Conformer, Transformer
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet import attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import robust_sb
from robust_sb.swap import encoder as packing_costs
from tests.swap.support import assert_rows_equal_alone, batch, multiplications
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


def build(name, kind="RelPosMHAXL", **options):
    cls, settings = ENCODERS[name]
    stock = enliven(cls(2, nhead=2, d_model=16, attention_type=kind, **settings, **options)).eval()
    return stock, robust_sb.convert(copy.deepcopy(stock), length_aware=True)


def call(model, x, lengths=None, causal=False, kind="RelPosMHAXL"):
    positions = attention.RelPosEncXL(16).to(x.device)(x) if kind == "RelPosMHAXL" else None
    future = Transformer.get_lookahead_mask(x) if causal else None
    return model(x, future, padding_mask(x, lengths), positions)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("kind", ["RelPosMHAXL", "regularMHA"])
def test_outputs_weights_and_gradients_are_stocks_alone(name, kind, group_cost, device):
    (stock, ours), how = build(name, kind), {"kind": kind, "causal": "causal" in name}
    stock, ours, x, lengths = (t.to(device) for t in (stock, ours, *batch(16, sizes=SIZES)))
    y, weights = call(ours, x, lengths, **how)
    assert type(weights) is list and weights[1].shape[-2:] == (40, 40)
    upstream, total = torch.randn_like(y), 0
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


@pytest.mark.parametrize("name", ["branchformer", "conformer", "transformer"])
@torch.no_grad()
def test_the_work_is_that_of_the_rows_alone(name, monkeypatch):
    monkeypatch.setattr(packing_costs, "GROUP_COST", 0)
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


@pytest.mark.parametrize("lowest", [-2, 1], ids=["a band", "only later frames"])
def test_a_query_that_a_mask_leaves_no_key_gives_stocks_zeros(lowest, group_cost):
    (stock, ours), (x, lengths) = build("conformer"), batch(16, sizes=SIZES)

    def run(model, x, mask=None):
        ahead = torch.arange(x.size(1)) - torch.arange(x.size(1)).unsqueeze(1)
        return model(x, (ahead < lowest) | (ahead > 2), mask, attention.RelPosEncXL(16)(x))[0]

    y = run(ours, x, padding_mask(x, lengths))
    assert_rows_equal_alone(y, lambda row: run(stock, row), x, SIZES)
    y.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in ours.parameters())


@pytest.mark.parametrize("name", ["branchformer", "conformer"])
@pytest.mark.parametrize(
    "sizes", [(40, 0, 12, 31, 25), (9, 400, 0, 12, 10)], ids=["mixed", "skewed"]
)
def test_another_device_packs_rows_of_any_length(name, sizes, device, monkeypatch):
    monkeypatch.setattr(packing_costs, "GROUP_COST", 0)
    ours, x, lengths = (t.to(device) for t in (build(name)[1], *batch(16, sizes=sizes)))
    y = call(ours, x, lengths)[0]
    for row, size in enumerate(sizes):
        assert not y[row, size:].any()
        if size:
            alone = call(ours, x[row : row + 1, :size], lengths.new_ones(1))[0]
            assert_close(y[row, :size], alone[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["branchformer", "conformer"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("shortest", "most"), [(4, 0.75), (16, None)])
def test_another_device_multiplies_less_if_there_is_enough_padding(
    kind, causal, shortest, most, device
):
    if device.type != "gpu" or (causal and kind == "branchformer"):
        pytest.skip("Only the stand-in counts, and stock has no causal Branchformer.")
    from tests.second_device import COUNT

    options = {"encoder_module": kind, "attention_type": "RelPosMHAXL", "causal": causal}
    options["normalize_before"] = True
    stock = TransformerASR(5, 8, 64, 2, 3, 0, 256, csgu_linear_units=384, **options)
    x, lengths = (t.to(device) for t in batch(8, sizes=range(shortest, 21), fill=0))
    counts = []
    for model in stock, robust_sb.convert(copy.deepcopy(stock), length_aware=True):
        model.to(device)
        COUNT.clear()
        model.encode(x, lengths).sum().backward()
        counts.append(COUNT.copy())
    theirs, ours = counts
    share = ours["multiplications"] / theirs["multiplications"]
    assert share <= most if most else share == pytest.approx(1, abs=0.02)
    assert ours["operators"] <= 1.25 * theirs["operators"]
    assert ours["syncs"] <= theirs["syncs"] + 1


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

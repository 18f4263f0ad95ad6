import copy

import pytest
import torch
from speechbrain.lobes.models.transformer.Transformer import get_lookahead_mask
from speechbrain.nnet import attention as stock
from speechbrain.nnet.RNN import AttentionalRNNDecoder
from torch.testing import assert_close

from robust_sb import convert
from tests.zoo import CASES, decode_too

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


def gradients(model, x, lengths, rows):
    model.zero_grad()
    y = decode_too(model, x, lengths)
    (y[:rows] * torch.linspace(-1, 1, y.size(-1))).sum().backward()
    return y, {name: p.grad.clone() for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("branchformer-", "transformer-"))]
)
def test_a_row_that_rounds_to_no_frame_leaves_the_other_rows_gradients_unchanged(name):
    theirs, ours = CASES[name].pair()
    x, lengths = torch.randn(3, 40, 8), torch.tensor([1, 0.5, 0.01])
    assert any(g.isnan().any() for g in gradients(theirs, x, lengths, 2)[1].values())
    y, found = gradients(ours, x, lengths, 2)
    assert y.isfinite().all()
    assert_close(found, gradients(theirs, x[:2], lengths[:2], 2)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mask", ["none", "float", "bool", "per head"])
def test_masks_that_leave_a_key_give_stocks_output_and_weights(mask):
    theirs, x = stock.MultiheadAttention(2, 8), torch.randn(2, 5, 8)
    ahead = get_lookahead_mask(x)
    masks = {"float": ahead, "bool": ahead < 0, "per head": (ahead < 0).repeat(4, 1, 1)}
    arguments = x, x, x, masks.get(mask), torch.arange(5) >= torch.tensor([[5], [2]])
    ours = convert(copy.deepcopy(theirs))
    assert_close(ours(*arguments), theirs(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("counts", [[1, 1], [7, 3], [7, 0]])
def test_relative_attention_is_stocks_bit_for_bit_with_dropout(counts, causal):
    theirs = stock.RelPosMHAXL(8, 2, dropout=0.2, mask_pos_future=causal)
    x = torch.randn(2, counts[0], 8, requires_grad=True)
    mask = torch.arange(counts[0]) >= torch.tensor(counts).unsqueeze(1)

    def run(layer):
        torch.manual_seed(1)
        y, weights = layer(x, x, x, stock.RelPosEncXL(8)(x), mask)
        return y, weights, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    assert_close(run(convert(copy.deepcopy(theirs))), run(theirs), rtol=0, atol=0)


def test_a_nan_in_a_valid_frame_is_not_hidden():
    x = torch.randn(2, 5, 8)
    x[0, 1] = float("nan")
    mask = torch.zeros(2, 5, dtype=torch.bool)
    y, _ = convert(stock.MultiheadAttention(2, 8))(x, x, x, key_padding_mask=mask)
    assert y[0].isnan().all()
    assert y[1].isfinite().all()


@pytest.mark.parametrize("kind", ["content", "location", "keyvalue"])
def test_recurrent_decoder_is_finite_on_an_empty_row(kind):
    decoder = AttentionalRNNDecoder("gru", kind, 4, 4, 1, 6, 3, channels=2, kernel_size=2)
    arguments = torch.randn(2, 3, 3), torch.randn(2, 7, 6), torch.tensor([1.0, 0.0])
    expected = decoder(*arguments)[0]
    y = convert(decoder)(*arguments)[0]
    assert expected[1].isnan().all()
    assert y.isfinite().all()
    assert_close(y[0], expected[0])

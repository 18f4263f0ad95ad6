import logging

import pytest
import torch
from speechbrain.lobes.models import convolution as stock_convolution
from speechbrain.lobes.models.transformer import Branchformer as stock
from torch.testing import assert_close

from robust_sb import ConvolutionalSpatialGatingUnit, InputTooShortError
from robust_sb.lobes.models.transformer.Branchformer import BranchformerEncoder
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES, enliven, padding_mask


@pytest.mark.parametrize("bf16", [False, True])
def test_the_reported_shape_ends_stock_and_trains_with_ours(bf16, device):
    x = torch.randn(12, 13, 3072, device=device, requires_grad=True)
    unit = ConvolutionalSpatialGatingUnit(3072).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        with pytest.raises(RuntimeError, match=r"padding \(15, 15\) at dimension 2 .*12, 1536, 13"):
            stock_convolution.ConvolutionalSpatialGatingUnit(3072).to(device)(x)
        y = unit(x)
    y.sum().backward()
    assert y.shape == (12, 13, 1536)
    assert all(t.grad.isfinite().all() and t.grad.any() for t in (x, *unit.parameters()))


@pytest.mark.parametrize("length_aware", [False, True])
def test_a_whole_model_trains_on_short_input_under_bf16(length_aware, device):
    case = CASES["TransformerASR"]
    model = case.build(length_aware=length_aware).to(device)
    x, lengths = case.input(3, 13).to(device), torch.tensor([1, 0.5, 0], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        case.run(model, x, lengths).float().square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("length_aware", [False, True])
def test_each_model_says_once_that_it_falls_back(length_aware, caplog):
    case = CASES["BranchformerEncoder"]
    short = (20, torch.tensor([1, 0.65])) if length_aware else (13, None)
    for said in (0, 1):
        model = case.build(length_aware=length_aware)
        case.run(model, case.input(2, 20), torch.tensor([1, 0.8]))
        assert len(caplog.records) == said
        for _ in range(3):
            case.run(model, case.input(2, short[0]), short[1])
        assert len(caplog.records) == said + 1
    assert caplog.records[0].levelno == logging.WARNING
    assert "layers.0.convolution_branch.csgu.conv got 13 frames" in caplog.text


@pytest.mark.parametrize(
    "name", ["TransformerASR", "BranchformerEncoderLayer", "ConvolutionBranch"]
)
def test_no_frames_at_all_is_refused(name):
    case = CASES[name]
    model = case.build(attention_type="regularMHA") if "Layer" in name else case.build()
    with pytest.raises(InputTooShortError, match="got 0 frames"):
        case.run(model, case.input(2, 0), None)


def test_length_aware_encoder_never_reads_a_value_from_the_device():
    case = CASES["BranchformerEncoder"]
    model = case.build(length_aware=True).to("meta")  # Any such read raises on this device.
    x, lengths = (tensor.to("meta") for tensor in case.batch())
    assert case.run(model, x, lengths).shape == x.shape


@pytest.mark.parametrize("length", [0.5, 0.0])
def test_a_batch_that_no_row_fills_is_encoded_and_decoded(length):
    case = CASES["TransformerASR"]
    model, x = case.pair(length_aware=True)[1], case.input(2, 10)
    y = case.run(model, x, torch.tensor([length, length]))
    assert y.isfinite().all()
    assert_close(y[0], case.run(model, x, torch.tensor([length, 1]))[0])


def test_decode_takes_a_batch_that_no_row_fills():
    theirs, ours = CASES["TransformerASR"].pair()
    tokens, memory, counts = torch.ones(2, 3).long(), torch.randn(2, 10, 8), torch.tensor([5, 4])
    expected = theirs.decode(tokens, memory[:, :5], counts)[0]
    assert_close(ours.decode(tokens, memory, counts)[0], expected)


class MeanMixing(torch.nn.Module):
    def forward(self, x, valid):
        weights = valid.unsqueeze(-1)
        return (x * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1)


@pytest.fixture
def fork(monkeypatch):
    """Overwrite stock as a fork does: a new argument, a helper method, and True for valid."""
    layer, encoder = stock.BranchformerEncoderLayer, stock.BranchformerEncoder
    build_encoder = encoder.__init__

    def build(self, *args, mode, **kwargs):
        build_encoder(self, *args, attention_type="regularMHA", **kwargs)
        self.mode = mode
        for each in self.layers:
            each.mha_layer = MeanMixing()

    def forward(self, x, src_mask=None, src_key_padding_mask=None, pos_embs=None):
        return x + self.mha_layer(x, src_key_padding_mask) + self._local(x), None

    monkeypatch.setattr(encoder, "__init__", build)
    monkeypatch.setattr(layer, "forward", forward)
    monkeypatch.setattr(layer, "_local", lambda self, x: self.convolution_branch(x), raising=False)


@pytest.mark.parametrize("sizes", [[20, 16, 15, 1], [20, 0, 7], [20, 0, 20]])
def test_a_fork_with_an_inverted_mask_gives_each_row_its_own_result(fork, sizes):
    model = BranchformerEncoder(2, 8, 2, csgu_linear_units=16, mode="lite", length_aware=True)
    x, lengths = torch.randn(len(sizes), 20, 8), torch.tensor(sizes) / 20

    def run(model, x, lengths):
        return model(x, src_key_padding_mask=~padding_mask(x, lengths))[0]

    y = run(enliven(model).eval(), x, lengths)
    assert model.mode == "lite"
    for row, size in enumerate(sizes):
        if size:
            alone = run(model, x[row : row + 1, :size], torch.ones(1))
            assert_close(y[row, :size], alone[0], rtol=0, atol=1e-4)


def test_without_length_awareness_a_batch_changes_the_result():
    case = CASES["BranchformerEncoder"]
    with pytest.raises(AssertionError, match=r"layers\.0\.convolution_branch\.csgu"):
        assert_batch_invariant(case.pair()[1], *case.batch(), run=case.run)

"""With no gradient, long input goes through attention in blocks, and the result is stock's."""

import copy
import pickle

import pytest
import torch
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet import attention
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import robust_sb
from robust_sb.fast import attention as blocks
from tests.zoo import enliven

SIZE, COUNTS = 150, [150, 70, 9]
TYPES = ["regularMHA", "RelPosMHAXL", "hypermixing"] + ["RoPEMHA"] * hasattr(attention, "RoPEMHA")
MODELS = [
    (module, kind) for module in ("transformer", "conformer", "branchformer") for kind in TYPES
]
MODELS = [pair for pair in MODELS if pair != ("branchformer", "RoPEMHA")]  # Stock has none.


@pytest.fixture(autouse=True)
def short_is_long(monkeypatch):
    for module in blocks, robust_sb.swap.encoder:
        monkeypatch.setattr(module, "LONG", 32)
    monkeypatch.setattr(blocks, "_SCORES", 1)
    monkeypatch.setattr(blocks.blocks, "__defaults__", (16,))


class Squares(TorchDispatchMode):
    """Notes the operators that put a value for each pair of frames into memory."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        for x in y if isinstance(y, tuple) else [y]:
            if isinstance(x, torch.Tensor):
                sizes = [n for n, step in zip(x.shape, x.stride(), strict=True) if step]
                self.found += [op] * (sum(n >= SIZE for n in sizes) > 1)
        return y


def pair(module, kind, length_aware, causal=False):
    torch.manual_seed(0)
    options = {"encoder_module": module, "attention_type": kind, "csgu_linear_units": 16}
    options |= {"causal": causal, "normalize_before": True, "kernel_size": 5, "d_ffn": 16}
    stock = enliven(TransformerASR(5, 8, 8, 2, 2, 0, **options)).eval()
    return stock, robust_sb.convert(copy.deepcopy(stock), length_aware=length_aware)


def assert_as_stock(stock, ours, **options):
    x, lengths = torch.randn(3, SIZE, 8), torch.tensor(COUNTS) / SIZE
    with Squares() as squares:
        y = ours.encode(x, lengths, **options)
    assert squares.found == []
    together = stock.encode(x, lengths, **options)
    for row, count in enumerate(COUNTS):
        alone = stock.encode(x[row : row + 1, :count], torch.ones(1), **options)[0]
        expected = alone if ours.length_aware else together[row, :count]
        assert_close(y[row, :count], expected, rtol=0, atol=1e-4, equal_nan=not ours.length_aware)


@pytest.mark.parametrize("length_aware", [False, True])
@pytest.mark.parametrize(("module", "kind"), MODELS)
@torch.no_grad()
def test_no_encoder_holds_a_value_for_each_pair_of_frames(module, kind, length_aware):
    assert_as_stock(*pair(module, kind, length_aware))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("length_aware", [False, True])
@pytest.mark.parametrize("chunks", [None, DynChunkTrainConfig(8), DynChunkTrainConfig(8, 20)])
@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "hypermixing"])
@torch.no_grad()
def test_nor_does_a_causal_or_a_chunked_one(kind, chunks, length_aware):
    models = pair("conformer", kind, length_aware, causal=chunks is None)
    assert_as_stock(*models, dynchunktrain_config=chunks)


@pytest.mark.parametrize("length_aware", [False, True])
@pytest.mark.parametrize("kind", ["regularMHA", "RelPosMHAXL", "hypermixing"])
def test_the_weights_are_computed_when_they_are_read_and_as_they_were(kind, length_aware):
    stock, ours = (model.encoder for model in pair("conformer", kind, length_aware))
    x, mask = torch.randn(2, SIZE, 8), torch.zeros(2, SIZE, dtype=torch.bool)
    positions = attention.RelPosEncXL(8)(x) if kind == "RelPosMHAXL" else None
    with Squares() as squares:
        found = ours.requires_grad_(False)(x, None, mask, positions)[1]
    expected = stock(x, None, mask, positions)[1]
    assert squares.found == [] and found[0].shape == expected[0].shape
    for weight in ours.parameters():
        weight.zero_()
    assert_close([found[0] + 0, pickle.loads(pickle.dumps(found[1]))], expected)


def test_gradients_take_stocks_way():
    (stock, ours), x = pair("transformer", "RelPosMHAXL", False), torch.randn(1, SIZE, 8)
    for model in stock, ours:
        model.encode(x, torch.ones(1)).square().sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)))

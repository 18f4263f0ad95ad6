"""The tuned matrix product, on whatever CPU runs the tests. The oracle is ``F.linear``."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robust_sb
from robust_sb.fast import products, selector
from tests.swap.support import batch
from tests.swap.test_packed import SIZES, build, call

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def onednn(monkeypatch):
    """Every product of float32 goes to oneDNN, whose calls this counts."""
    monkeypatch.setattr(selector, "has_narrow_blas", lambda: True)
    monkeypatch.setattr(selector, "MIN_PRODUCT", 1)
    monkeypatch.setattr(selector, "MIN_SIDE", 1)
    with mock.patch.object(products, "onednn_linear", wraps=products.onednn_linear) as calls:
        yield calls


@pytest.mark.parametrize("outputs", [3, 9])
def test_first_and_second_derivatives_are_torchs(onednn, outputs):
    inputs = [torch.randn(s, requires_grad=True) for s in ((2, 7, 5), (outputs, 5), (outputs,))]

    def derivatives(linear):
        y = linear(*inputs).relu_()
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_close(derivatives(products.linear), derivatives(F.linear), rtol=1e-4, atol=1e-3)
    assert onednn.call_count > 3


@pytest.mark.parametrize("name", ["branchformer", "conformer", "transformer"])
def test_a_packed_encoder_uses_it_for_every_weight_and_gives_the_same(onednn, name, monkeypatch):
    model, (x, lengths) = build(name)[1], batch(16, sizes=SIZES)

    def results():
        y = call(model, x, lengths)[0]
        return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))

    found = results()
    used = {each.args[1].data_ptr() for each in onednn.mock_calls}
    weights = [p for name, p in model.named_parameters() if p.dim() == 2 and "pos_bias" not in name]
    assert {weight.data_ptr() for weight in weights} <= used
    monkeypatch.setattr(selector, "has_narrow_blas", lambda: False)
    assert_close(found, results(), rtol=1e-3, atol=1e-3)


def test_stocks_arithmetic_autocast_and_other_types_stay_with_torch(onednn):
    stock, ours = build("conformer")
    x, lengths = batch(16, sizes=SIZES, fill=0)
    call(robust_sb.convert(copy.deepcopy(stock), length_aware=False), x, lengths)
    with torch.autocast("cpu"):
        call(ours, x, lengths)
    products.linear(torch.ones(2, 2).double(), torch.ones(2, 2).double())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        products.linear(torch.ones(2, 3), torch.ones(2, 2))
    assert not onednn.called


@pytest.mark.parametrize(
    ("vendor", "capability", "limit", "expected"),
    [
        ("AuthenticAMD", "AVX512", "", True),
        ("AuthenticAMD", "AVX2", "", False),
        ("GenuineIntel", "AVX512", "", False),
        ("GenuineIntel", "AVX512", "AVX2", True),
    ],
)
def test_it_is_chosen_where_mkl_leaves_avx512_unused(
    vendor, capability, limit, expected, monkeypatch
):
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", limit)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    with (
        mock.patch.object(Path, "read_text", return_value=f"vendor_id\t: {vendor}\n"),
        mock.patch.object(Path, "exists", return_value=True),
    ):
        assert selector.has_narrow_blas.__wrapped__() == expected

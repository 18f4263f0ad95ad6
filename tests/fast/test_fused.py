"""The gating kernel with the activation and the dropout inside it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from robust_sb.core.padding import Geometry
from robust_sb.fast import gating

GROUPS = [(9, [9, 4]), (6, [6, 1, 5])]


@pytest.mark.parametrize("gelu", [None, "none", "tanh"])
@pytest.mark.parametrize("share", [0, 0.25])
@pytest.mark.parametrize("create_graph", [False, True])
def test_it_equals_the_steps_one_after_another(gelu, share, create_graph, monkeypatch):
    monkeypatch.setattr(gating, "TRAINING_BLOCK_ELEMENTS", 1)  # Many blocks.
    x = torch.randn(1, 36, 64, requires_grad=True)
    weights = [torch.randn(shape, requires_grad=True) for shape in (32, 32, (32, 1, 3), 32)]
    how = tuple(weights), 1e-5, Geometry(1, 1, 3, 1, "reflect"), "zeros", GROUPS
    apart = gating.gate(x if gelu is None else F.gelu(x, approximate=gelu), *how)
    fused = gating.gate(x, *how, gelu, share)
    assert (fused[apart != 0] == 0).float().mean() == pytest.approx(share, abs=0.06)
    apart, probe = apart * (fused != 0) / (1 - share), torch.randn(fused.shape)
    assert_close(fused, apart, rtol=1e-4, atol=1e-4)
    ours, theirs = (
        torch.autograd.grad(y, [x, *weights], probe, create_graph=create_graph)
        for y in (fused, apart)
    )
    assert_close(ours, theirs, rtol=1e-3, atol=1e-3)

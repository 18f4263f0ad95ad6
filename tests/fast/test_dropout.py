import pytest
import torch

from robust_sb.fast.dropout import fast_dropout


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_it_drops_its_share_independently_and_keeps_the_mean(p):
    x = torch.ones(3, 100_001, requires_grad=True)
    y = fast_dropout(torch.nn.Dropout(p))(x)
    dropped = (y == 0).float().flatten()
    assert dropped.mean().item() == pytest.approx(p, abs=0.005)
    for lag in (1, 2, 3, 4):  # Four neighbours share a random number.
        assert (dropped * dropped.roll(lag)).mean().item() == pytest.approx(p * p, abs=0.005)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-3)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_torchs_seed_decides_the_mask_as_activation_checkpointing_needs():
    drop, masks = fast_dropout(torch.nn.Dropout(0.5)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(drop(torch.ones(99)).tolist())
    assert masks[0] == masks[1] != masks[2]


def test_eval_mode_drops_nothing():
    x = torch.randn(5)
    assert fast_dropout(torch.nn.Dropout().eval())(x) is x


@pytest.mark.parametrize("layer", [torch.nn.Dropout(0), torch.nn.Dropout(1), torch.nn.ReLU()])
def test_any_other_layer_stays(layer):
    assert fast_dropout(layer) is layer

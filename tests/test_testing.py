import pytest
import speechbrain as sb
import torch

from robust_sb.testing import assert_batch_invariant

X, LENGTHS = torch.arange(80.0).view(2, 10, 4).sin(), torch.tensor([1.0, 0.5])


class Centre(torch.nn.Module):
    def forward(self, x, lengths=None):
        return x - x.sum(1, keepdim=True) / len(x[0])


class CentreOnlyGradients(torch.nn.Module):
    def forward(self, x):
        return x + (x.mean() - x.mean().detach())


def test_the_first_module_that_differs_is_named():
    model = sb.nnet.containers.Sequential(
        fine=torch.nn.Linear(4, 4), culprit=Centre(), later=Centre()
    )
    with pytest.raises(AssertionError, match=r"Row 1 \(5 of 10 frames\).* at culprit \(Centre\)"):
        assert_batch_invariant(model, X, LENGTHS)


def test_a_stock_convolution_fails_and_keeps_its_mode_hooks_and_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), sb.nnet.CNN.Conv1d(4, 3, in_channels=4))
    model[0].eval()
    with pytest.raises(AssertionError, match=r"at 1 \(Conv1d\)"):
        assert_batch_invariant(model, X, LENGTHS)
    assert [model.training, model[0].training, model[1].training] == [True, False, True]
    assert not any(module._forward_hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradients_that_differ_under_equal_outputs_are_found():
    assert_batch_invariant(CentreOnlyGradients(), X, LENGTHS, gradients=False)
    with pytest.raises(AssertionError, match="gradient of the input"):
        assert_batch_invariant(CentreOnlyGradients(), X, LENGTHS)


def test_nan_never_counts_as_equal():
    with pytest.raises(AssertionError, match="differs by nan"):
        assert_batch_invariant(torch.nn.Identity(), X.log(), LENGTHS)


def test_a_batch_without_padding_is_refused_because_it_would_prove_nothing():
    with pytest.raises(ValueError, match="padding"):
        assert_batch_invariant(Centre(), X, torch.ones(2))


class Stacked(torch.nn.Module):
    """Returns its layers on axis 0, in a dict, and has an ``encode`` that takes no input."""

    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def forward(self, x, attention_mask):
        total = (x * attention_mask.unsqueeze(2) if self.masks else x).sum(1, keepdim=True)
        return {"layers": torch.stack([x, x + total, 2 * x])}

    def encode(self, **kwargs):
        raise NotImplementedError


def test_an_attention_mask_is_passed_and_rows_are_found_on_another_axis():
    assert_batch_invariant(Stacked(masks=True), X, LENGTHS)
    with pytest.raises(AssertionError, match="Row 1"):
        assert_batch_invariant(Stacked(masks=False), X, LENGTHS)

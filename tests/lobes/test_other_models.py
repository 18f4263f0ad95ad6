import pytest
import torch
from speechbrain.lobes.models.HifiGAN import DiscriminatorP
from torch.testing import assert_close

from robust_sb import convert
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES


def test_an_empty_row_does_not_poison_ecapa_in_training():
    case = CASES["ECAPA_TDNN"]
    theirs, ours = (model.train() for model in case.pair())
    x, lengths = case.input(3, 20), torch.tensor([1.0, 0.5, 0.0])
    assert theirs(x, lengths).isnan().all()
    y = ours(x, lengths)
    y.square().sum().backward()
    tensors = y, *ours.buffers(), *(p.grad for p in ours.parameters())
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("name", ["ECAPA_TDNN", "Xvector", "InputNormalization", "TransformerASR"])
def test_defaults_treat_a_padded_batch_as_stock_does(name):
    case = CASES[name]
    x, lengths = case.input(3, 46), torch.tensor([46, 30, 17]) / 46
    theirs, ours = case.pair()
    assert_close(case.run(ours, x, lengths), case.run(theirs, x, lengths), rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [1, 15, 16, 17])
def test_sepformer_output_is_as_long_as_its_input(size):
    assert CASES["SepformerWrapper"].build()(torch.randn(2, size)).shape == (2, size, 2)


def test_period_discriminator_takes_less_than_half_a_period():
    theirs = DiscriminatorP(11)
    ours, x = convert(DiscriminatorP(11)), torch.randn(1, 1, 2000)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x)[0], theirs(x)[0])
    with pytest.raises(RuntimeError, match=r"padding \(0, 8\)"):
        theirs(x[..., :3])
    assert_close(ours(x[..., :3])[0], ours(torch.nn.functional.pad(x[..., :3], (0, 8)))[0])


@pytest.mark.parametrize("name", ["ECAPA_TDNN", "BranchformerEncoder"])
def test_rows_that_all_are_long_enough_to_reflect_give_what_they_give_alone(name, device):
    case, lengths = CASES[name], torch.tensor([40, 17, 25], device=device) / 40
    model, x = case.pair(length_aware=True)[1].to(device), case.input(3, 40).to(device)
    list(model.modules())[2].register_forward_hook(lambda *_: None)  # Keeps the padded path.
    assert_batch_invariant(model, x, lengths, run=case.run, fill=torch.nan)

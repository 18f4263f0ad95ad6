import pytest
import torch
from speechbrain.augment.augmenter import Augmenter
from speechbrain.augment.freq_domain import SpectrogramDrop as StockDrop

from robust_sb.augment.freq_domain import SpectrogramDrop

FILLINGS = ["zeros", "mean", "rand", "cutcat", "swap"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_recipe_masks_spare_most_of_a_short_clip():
    clips = torch.ones(200, 40, 1)
    assert (StockDrop(15, 25, 4, 4)(clips.clone()) == 0).float().mean() > 0.7
    masked = (SpectrogramDrop(15, 25, 4, 4, max_share=0.2)(clips) == 0).sum((1, 2))
    assert masked.max() == 8
    assert masked.min() > 0


@pytest.mark.parametrize("max_share", [None, 0.0, 0.15, 0.5, 1.0])
def test_masks_lie_inside_each_row_and_within_its_share(max_share):
    frames = torch.arange(101)
    drop = SpectrogramDrop(15, 25, 4, 4, max_share=max_share)
    augmenter = Augmenter(augmentations=[drop])
    masked = augmenter(torch.ones(101, 100, 1), frames / 100)[0][..., 0] == 0
    budget = frames * round(100 * (1 if max_share is None else max_share)) // 100
    assert not masked[torch.arange(100) >= frames[:, None]].any()
    assert (masked.sum(1) <= budget).all()
    assert torch.equal(masked.any(1), budget > 0)


def test_every_frame_of_a_short_row_can_be_masked():
    drop = SpectrogramDrop(3, 3, 1, 1, max_share=0.5)
    masked = drop(torch.ones(200, 50, 1), torch.full((200,), 0.2))[..., 0] == 0
    assert masked.sum(1).tolist() == [3] * 200
    assert masked.any(0).tolist() == [True] * 10 + [False] * 40


def test_frequency_masks_are_capped_and_stop_at_the_end_of_the_row():
    drop = SpectrogramDrop(10, 20, 2, 2, dim=2, max_share=0.25)
    masked = drop(torch.ones(50, 10, 32), torch.full((50,), 0.5)) == 0
    assert masked[:, :5].sum(2).max() == 8
    assert not masked[:, 5:].any()


@pytest.mark.parametrize("replace", FILLINGS)
@pytest.mark.parametrize("dim", [1, 2])
def test_without_cap_or_padding_it_equals_stock(replace, dim):
    x = torch.randn(3, 60, 40)
    torch.manual_seed(1)
    expected = StockDrop(replace=replace, dim=dim)(x.clone())
    torch.manual_seed(1)
    assert torch.equal(SpectrogramDrop(replace=replace, dim=dim)(x, torch.ones(3)), expected)


@pytest.mark.parametrize("replace", [*FILLINGS, "random_selection"])
def test_padding_never_fills_a_mask(replace):
    frames = torch.tensor([30, 0, 12, 1, 20])
    valid = torch.arange(30) < frames[:, None]
    x = torch.where(valid[..., None], torch.randn(5, 30, 4), torch.nan)
    y = SpectrogramDrop(5, 10, 3, 3, replace, max_share=0.9)(x, frames / 30)
    assert y[valid].isfinite().all()
    assert not torch.equal(y[valid], x[valid])


@pytest.mark.parametrize("replace", FILLINGS)
@pytest.mark.parametrize("shape", [(2, 0, 4), (1, 1, 4), (2, 3, 9, 4)])
def test_any_shape_is_kept(replace, shape):
    assert SpectrogramDrop(replace=replace)(torch.ones(shape), torch.ones(shape[0])).shape == shape


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="max_share"):
        SpectrogramDrop(max_share=20)
    with pytest.raises(ValueError, match="lengths"):
        SpectrogramDrop()(torch.ones(2, 9, 4), torch.tensor([9.0, 4.0]))

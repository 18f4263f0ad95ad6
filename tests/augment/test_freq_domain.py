import pytest
import torch
from speechbrain.augment.augmenter import Augmenter
from speechbrain.augment.freq_domain import SpectrogramDrop as StockDrop
from speechbrain.augment.freq_domain import Warping as StockWarping
from torch.testing import assert_close

from robust_sb import carry, lengths_of
from robust_sb.augment.freq_domain import SpectrogramDrop, Warping
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import plain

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


@pytest.mark.parametrize("augmenter", [SpectrogramDrop(3, 6), Warping()])
def test_lengths_may_be_on_the_host_or_a_list_or_an_array_or_carried(augmenter, device):
    x, lengths = torch.randn(2, 40, 4).to(device), torch.tensor([1.0, 0.5])
    calls = [(x, given) for given in (lengths.to(device), lengths, [1.0, 0.5], lengths.numpy())]
    results = []
    for call in *calls, carry_both(x, lengths), (carry(x, lengths),):
        torch.manual_seed(1)
        results.append(augmenter(*call))
    assert lengths_of(results[-1]).tolist() == [1.0, 0.5]
    assert_close(plain(results[1:]), results[:1] * 5)


def test_warping_keeps_a_short_rows_speech_in_its_frames():
    x, lengths = torch.ones(2, 200, 2), torch.tensor([1.0, 0.1])
    x[1, :20], x[1, 20:] = torch.arange(1.0, 21.0)[:, None], 0
    assert any(StockWarping()(x.clone())[1, 20:].abs().max() > 1 for _ in range(30))
    augmenter = Augmenter(augmentations=[Warping()])
    rows = torch.stack([augmenter(x, lengths)[0][1, :, 0] for _ in range(30)])
    assert not rows[:, 20:].any()
    assert_close(rows[:, 19], torch.full((30,), 20.0))
    assert (rows != x[1, :, 0]).any(1).sum() > 20


@pytest.mark.parametrize("dim", [1, 2])
def test_warping_without_padding_equals_stock(dim):
    x = torch.randn(3, 60, 40)
    torch.manual_seed(1)
    expected = StockWarping(dim=dim)(x.clone())
    torch.manual_seed(1)
    assert torch.equal(Warping(dim=dim)(x, torch.ones(3)), expected)
    assert not torch.equal(x, expected)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("bins", [4, 12])
def test_warping_takes_any_row_and_reads_no_padding(dim, bins):
    frames = torch.tensor([30, 0, 12, 1, 12])
    valid = torch.arange(30) < frames[:, None]
    x = torch.where(valid[..., None], torch.randn(5, 30, bins), torch.nan)
    assert torch.equal(Warping(dim=dim)(x, frames / 30).isnan(), x.isnan())

import numpy
import pytest
import soundfile
import torch
from speechbrain.augment import time_domain as stock
from speechbrain.augment.augmenter import Augmenter
from torch.testing import assert_close

from robust_sb import carry, lengths_of
from robust_sb.augment.time_domain import AddReverb, DropChunk
from robust_sb.ragged.tensor import plain

DELAY = 40  # Of the direct sound.


@pytest.fixture
def room(tmp_path):
    """A manifest of one response of 0.5 s, and that response."""
    response = 0.1 * torch.randn(8000) * torch.linspace(0, -5, 8000).exp()
    response[:DELAY], response[DELAY] = 0, 1
    soundfile.write(tmp_path / "room.wav", response.numpy(), 16000, "FLOAT")
    header = "ID,duration,wav,wav_format,wav_opts"
    (tmp_path / "rooms.csv").write_text(f"{header}\nroom,0.5,{tmp_path / 'room.wav'},wav,\n")
    return str(tmp_path / "rooms.csv"), response


def share(x, part):
    return float(x[part].square().sum() / x.square().sum())


@pytest.mark.parametrize("options", [{}, {"rir_scale_factor": 2.0}, {"reverb_sample_rate": 8000}])
def test_no_echo_comes_before_the_speech(room, options):
    x = torch.randn(1, 4800).index_fill(1, torch.arange(3200), 0)
    assert share(stock.AddReverb(room[0], **options)(x)[0], slice(3100)) > 0.2
    assert share(AddReverb(room[0], **options)(x)[0], slice(3100)) < 1e-8


def test_each_row_is_convolved_alone_and_keeps_its_amplitude(room, device):
    counts = torch.tensor([6000, 1, 900, 0, 500])
    valid = torch.arange(6000) < counts[:, None]
    x = torch.randn(5, 6000).index_fill(0, torch.tensor(4), 0).where(valid, torch.nan)
    y = AddReverb(room[0])(x.to(device), (counts / 6000).tolist()).cpu()
    assert torch.equal(y.isnan(), ~valid)
    assert not y[4, :500].any()
    for row, count in enumerate(counts[:3]):
        dry = x[row, :count]
        wet = torch.from_numpy(numpy.convolve(dry, room[1]))[DELAY : DELAY + count]
        assert_close(y[row, :count], wet * dry.abs().sum() / wet.abs().sum(), rtol=0, atol=1e-4)


def test_the_recipe_chunks_spare_most_of_a_short_clip():
    x, lengths = torch.ones(50, 4800), torch.ones(50)
    assert (stock.DropChunk(1000, 2000, 1, 5)(x, lengths) == 0).float().mean(1).max() > 0.8
    augmenter = Augmenter(augmentations=[DropChunk(1000, 2000, 1, 5, max_share=0.2)])
    dropped = (augmenter(x, lengths)[0] == 0).sum(1)
    assert 0 < dropped.min() <= dropped.max() <= 960


@pytest.mark.parametrize("options", [{}, {"noise_factor": 1.0}, {"drop_start": -300}])
def test_chunks_that_fit_are_stocks(options):
    x, lengths = torch.randn(2, 1024), torch.tensor([1.0, 0.5])
    x[1, 512:] = 0
    torch.manual_seed(1)
    expected = stock.DropChunk(10, 100, **options)(x, lengths)
    torch.manual_seed(1)
    assert_close(DropChunk(10, 100, **options)(x, lengths), expected)


@pytest.mark.parametrize("options", [{"noise_factor": 1.0}, {"drop_start": 50}, {"drop_end": -50}])
def test_chunks_longer_than_a_row_stay_inside_it(options, device):
    counts = torch.tensor([90, 1, 0, 70])
    valid = torch.arange(90) < counts[:, None]
    x = torch.ones(4, 90).where(valid, torch.nan)
    y = DropChunk(100, 200, **options)(carry(x.to(device), counts / 90))
    assert_close(lengths_of(y).cpu(), counts / 90)
    y = plain(y).cpu()
    assert torch.equal(y.isnan(), ~valid)
    assert (y[3, :70] != 1).any()


@pytest.mark.parametrize("augmenter", [stock.DropFreq(), stock.SpeedPerturb(16000, [90])])
def test_stocks_filters_need_no_class_of_ours(augmenter):
    x = torch.zeros(1, 16000).index_copy(1, torch.arange(3200, 4800), torch.randn(1, 1600))
    y = augmenter(x)[0]
    assert share(y, slice(round(0.2 * len(y)), round(0.3 * len(y)))) > 0.99


def test_bad_arguments_are_refused(room):
    with pytest.raises(ValueError, match="max_share"):
        DropChunk(max_share=20)
    with pytest.raises(ValueError, match="relative"):
        AddReverb(room[0])(torch.ones(2, 9), [9, 4])

import pytest
import torch
from speechbrain.augment.augmenter import Augmenter
from torch.testing import assert_close

from robust_sb import carry
from robust_sb.augment.silence import TrailingSilence
from robust_sb.core.lengths import on_host

COUNTS = torch.arange(400) % 51


def batch(*channels):
    """Rows of 0 to 50 ones, with NaN in the padding."""
    x = torch.where(torch.arange(50) < COUNTS[:, None], 1.0, torch.nan)
    return (x[..., None].repeat(1, 1, *channels) if channels else x), COUNTS / 50


def added(y, lengths):
    return (lengths.cpu() * y.size(1)).round().long() - COUNTS


@pytest.mark.parametrize("channels", [(), (2,)])
def test_each_row_keeps_its_speech_and_gets_its_own_silence(channels, device):
    x, lengths = batch(*channels)
    y, lengths = TrailingSilence(5, 0.25)(x.to(device), lengths.to(device))
    assert y.device == lengths.device and lengths.max() == 1
    assert_close(y.cpu()[:, :50], x.nan_to_num())
    assert not y[:, 50:].any()
    assert set(added(y, lengths).tolist()) == set(range(6))
    assert 70 < added(y, lengths).count_nonzero() < 130


def test_lengths_may_be_carried_or_pass_through_an_augmenter():
    silence, (x, lengths) = TrailingSilence(1, probability=1), batch()
    for y, longer in (silence(carry(x, lengths)), Augmenter(augmentations=[silence])(x, lengths)):
        assert added(y, longer).tolist() == [1] * len(x)


@pytest.mark.parametrize("settings", [(0.2,), (0,), (100, 50)])
def test_seconds_and_percentages_are_refused(settings):
    with pytest.raises(ValueError, match=f"not {settings[-1]}"):
        TrailingSilence(*settings)


def test_the_new_lengths_are_read_without_waiting_for_the_device(device):
    if device.type != "gpu":
        pytest.skip("Only the stand-in counts.")
    from tests.second_device import COUNT

    _, lengths = TrailingSilence(5)(*(t.to(device) for t in batch()))
    COUNT.clear()
    on_host(lengths)
    assert COUNT["syncs"] == 0

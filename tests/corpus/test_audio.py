import numpy as np
import pytest
import soundfile
import torch

from robust_sb.corpus.audio import AudioError, audio_info, load_audio


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 220 * np.arange(int(rate * seconds)) / rate, dtype="float32")


@pytest.fixture
def wav(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000), 16000, "FLOAT")
    return tmp_path / "a.wav"


@pytest.mark.parametrize(
    ("bounds", "part"),
    [
        ({}, slice(None)),
        ({"start": 10, "stop": 30}, slice(10, 30)),
        ({"start": "10", "stop": "30"}, slice(10, 30)),
        ({"start": 10}, slice(10, None)),
        ({"start": 7990, "stop": 9000}, slice(7990, None)),
        ({"start": 10, "stop": 10}, slice(0)),
        ({"start": 9000}, slice(0)),
    ],
)
def test_a_segment_is_that_slice_of_the_file(wav, bounds, part):
    source, expected = {"file": wav, **bounds}, torch.from_numpy(tone(16000))[part]
    assert torch.equal(load_audio(source, 16000), expected)
    assert audio_info(source) == (len(expected), 16000, 1)


def test_stereo_at_another_rate_is_downmixed_and_resampled(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([tone(44100), 0 * tone(44100)], 1), 44100)
    signal = load_audio(tmp_path / "a.flac", 16000)
    assert np.allclose(signal[50:-50].numpy(), tone(16000)[50:-50] / 2, atol=2e-3)


def test_a_file_without_samples_is_an_empty_tensor(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((0, 2)), 8000)
    assert load_audio(tmp_path / "a.wav", 16000).shape == (0,)


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
def test_a_file_that_was_cut_short_is_measured_by_what_decodes(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, tone(16000, 3), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 0 < audio_info(path).num_samples == len(load_audio(path, 16000)) < 30000


def test_a_flac_file_that_was_cut_short_is_unreadable(tmp_path):
    path = tmp_path / "a.flac"
    soundfile.write(path, tone(16000, 3), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match=r"a\.flac"):
        audio_info(path)


@pytest.mark.parametrize("bounds", [{"start": -1}, {"stop": 0.5}, {"start": 5, "stop": 4}])
def test_a_senseless_segment_names_its_file(wav, bounds):
    with pytest.raises(AudioError, match=r"a\.wav"):
        load_audio({"file": wav, **bounds}, 16000)

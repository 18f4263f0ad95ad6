import re

import numpy as np
import pytest
import soundfile
import torch
import torchaudio.functional

from robust_sb.corpus.audio import AudioError, audio_info, bad_samples, load_audio, survey_audio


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


def saved(tmp_path, signal, rate):
    soundfile.write(tmp_path / "a.wav", signal, rate, "FLOAT")
    return tmp_path / "a.wav"


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000])
def test_the_usual_rates_get_the_filter_of_speechbrains_recipes(tmp_path, rate):
    noise = torch.rand(2001) - 0.5
    expected = torchaudio.functional.resample(noise, rate, 16000)
    assert torch.equal(load_audio(saved(tmp_path, noise, rate), 16000), expected)


@pytest.mark.parametrize("rate", [11127, 44101, 191_999])
def test_an_odd_rate_builds_no_table_of_filters(tmp_path, rate, monkeypatch):
    monkeypatch.delattr(torchaudio.functional, "resample")  # It would take gigabytes.
    signal = load_audio(saved(tmp_path, tone(rate), rate), 16000)
    assert signal.shape == (8000,) and signal.dtype == torch.float32
    assert np.allclose(signal[200:-200].numpy(), tone(16000)[200:-200], atol=2e-4)


@pytest.mark.parametrize(("rate", "size"), [(8000, 2), (44100, 1), (11127, 2), (44101, 1)])
@pytest.mark.parametrize("value", [0.5, np.nan])
def test_one_sample_is_resampled_and_nan_stays_visible(tmp_path, rate, size, value):
    signal = load_audio(saved(tmp_path, [value], rate), 16000)
    assert len(signal) == size and (bad_samples(signal) is None) == (value == 0.5)
    assert len(load_audio(saved(tmp_path, [], rate), 16000)) == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e29, -1e29])
def test_one_bad_sample_is_told_from_audio_scaled_like_integers(value):
    signal = torch.tensor([0.0, 32767.0, -(2.0**23), 2.0**31])
    assert bad_samples(signal) is None
    assert bad_samples(torch.cat([signal, torch.tensor([value])]))


def id3_tag(size):
    return b"ID3\x04\0\0\0\0" + bytes(divmod(size, 128)) + b"\xff" * size


@pytest.mark.parametrize(("tag", "cut"), [(b"", 0), (id3_tag(300), 0), (b"", 9)], ids=range(3))
def test_an_mp3_of_variable_rate_without_a_header_is_read_whole(tmp_path, tag, cut):
    path = tmp_path / "a.mp3"
    loud_start = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    soundfile.write(path, np.concatenate([loud_start, np.zeros(40000), tone(16000) / 5]), 16000)
    whole, data = load_audio(path, 16000), path.read_bytes()
    after_xing = [match.start() for match in re.finditer(b"\xff\xf3", data)][1]
    path.write_bytes(tag + data[after_xing : len(data) - cut])
    assert soundfile.info(path).frames < 40000
    signal, delay = load_audio(path, 16000), 1105  # Only the header tells the encoder's delay.
    assert torch.allclose(signal[delay : delay + 51000], whole[:51000], atol=1e-4)
    assert audio_info(path).num_samples == len(signal)
    for start in (1000, 45000):
        part = load_audio({"file": path, "start": start, "stop": start + 999}, 16000)
        assert torch.allclose(part, signal[start : start + 999], atol=1e-4)


def test_a_flac_file_that_was_written_to_a_pipe_is_read_whole(tmp_path):
    path = tmp_path / "a.flac"
    soundfile.write(path, tone(16000, 3), 16000)
    whole, data = load_audio(path, 16000), bytearray(path.read_bytes())
    data[22:42] = bytes(20)  # The count and the checksum, which an encoder goes back to write.
    path.write_bytes(data)
    assert torch.equal(load_audio(path, 16000), whole)
    part = {"file": path, "start": 16000, "stop": 40000}
    assert torch.equal(load_audio(part, 16000), whole[16000:40000])
    assert audio_info(path).num_samples == survey_audio(path, decode=True).info.num_samples == 48000

"""Files as people have them give their samples, and a folder's are all found."""

import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch

from robust_sb.corpus.audio import AudioError, load_audio
from robust_sb.corpus.sources import Segment
from robust_sb.shipping.inputs import recordings_in
from robust_sb.shipping.reading import clips_of

RATE = 8000


def tone(seconds, rate=RATE):
    return (np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate) / 4).astype("float32")


def encode(name, codec, seconds=1, rate=48000, with_video=False):
    with av.open(name, "w") as file:
        video = with_video and file.add_stream("mpeg4", 10, width=16, height=16)
        sound = codec and file.add_stream(codec, rate, layout="mono")
        if video:
            file.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
        if sound:
            frame = av.AudioFrame.from_ndarray(tone(seconds, rate)[None], "fltp", "mono")
            frame.rate, frame.pts = rate, 0
            file.mux([*sound.encode(frame), *sound.encode()])
    return name


def read(source):
    clips = clips_of(Segment.of(source), RATE, 15, 1)
    return torch.cat([clip.samples[clip.start : clip.stop] for clip in clips])


def assert_is_the_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.3)
    assert torch.fft.rfft(samples).abs().argmax() * RATE / len(samples) == pytest.approx(440, 0.02)
    assert float(samples.std()) == pytest.approx(0.25 / 2**0.5, 0.2)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.mp4", "aac"), ("a.mkv", "flac")],
)
def test_a_phone_s_or_a_camera_s_file_is_read(name, codec):
    assert_is_the_tone(read(encode(name, codec, with_video=name in ("a.mp4", "a.mkv"))), 1)


@pytest.mark.parametrize(("format", "subtype"), [("WAV", "GSM610"), ("NIST", "ULAW")])
def test_a_call_of_over_30_s_is_read(format, subtype):
    soundfile.write("call", tone(35), RATE, subtype, format=format)
    assert_is_the_tone(read("call"), 35)


@pytest.mark.parametrize(("suffix", "rate"), [("mp3", RATE), ("ogg", RATE), ("mp3", 16000)])
def test_files_joined_by_cat_are_read_whole(suffix, rate, caplog):
    soundfile.write(f"a.{suffix}", tone(2), RATE)
    soundfile.write(f"b.{suffix}", tone(3, rate), rate)
    Path(f"c.{suffix}").write_bytes(b"".join(Path(f"{n}.{suffix}").read_bytes() for n in "ab"))
    assert_is_the_tone(read(f"c.{suffix}"), 5.2 if suffix == "mp3" else 5)
    assert not caplog.text


def test_a_wav_file_whose_recorder_never_wrote_its_size_is_read():
    soundfile.write("a.wav", tone(1), RATE)
    data = Path("a.wav").read_bytes()
    Path("b.wav").write_bytes(data[:4] + struct.pack("<I", 36) + data[8:40] + bytes(4) + data[44:])
    assert read("b.wav").equal(load_audio("a.wav", RATE))


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.wav"), "http:a.wav", "-", "50% a?.wav"])
def test_any_name_is_a_file_s(name):
    soundfile.write("a.wav", tone(1, 16000), 16000)
    os.link("a.wav", name)
    assert read(name).equal(load_audio("a.wav", RATE))


@pytest.mark.parametrize("channels", [1, 2, 6, 9])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_the_samples_are_those_that_training_reads(channels, subtype):
    soundfile.write(
        "a.wav", np.random.default_rng(0).normal(0, 0.1, (9000, channels)), RATE, subtype
    )
    for source in "a.wav", {"file": "a.wav", "channel": 1}, {"file": "a.wav", "start": 70}:
        assert read(source).equal(load_audio(source, RATE))


def test_damage_is_named(caplog):
    soundfile.write("a.flac", np.random.default_rng(0).normal(0, 0.1, 9 * RATE), RATE)
    data = Path("a.flac").read_bytes()
    Path("cut.flac").write_bytes(data[: len(data) // 2])
    Path("hole.flac").write_bytes(data[:40000] + bytes(30000) + data[70000:])
    for name in "cut.flac", "hole.flac":
        assert len(read(name)) < 8 * RATE and f"'{name}' is damaged" in caplog.text
    with pytest.raises(AudioError, match="no sound track"):
        read(encode("mute.mp4", None, with_video=True))


@pytest.mark.parametrize(("rate", "context"), [(8000, 1), (11025, 0.05), (8000, 0)])
def test_windows_cover_a_recording_once_and_hand_over_in_its_pauses(rate, context):
    sounds = [np.random.default_rng(n).normal(0, 0.1, n) for n in range(9000, 22000, 500)]
    soundfile.write(
        "long.flac", np.concatenate([np.r_[s, np.zeros(rate // 3)] for s in sounds]), rate
    )
    whole, clips = (
        load_audio("long.flac", RATE),
        list(clips_of(Segment(["long.flac"]), RATE, 8, context)),
    )
    own = [clip.samples[clip.start : clip.stop] for clip in clips]
    assert len(clips) > 3 and max(len(clip.samples) for clip in clips) <= 8 * RATE + 1
    assert sum(map(len, own)) == pytest.approx(len(whole), abs=len(clips))
    assert all(abs(clip.start - context * RATE) < 2 for clip in clips[1:])
    assert all(part[-400:].abs().max() < 1e-3 for part in own)
    assert rate != RATE or torch.cat(own).equal(whole)


def test_a_folder_s_audio_is_all_found_and_the_rest_is_counted(caplog):
    for name in "in", "in/.cache", "elsewhere":
        Path(name).mkdir()
    for name in "in/a.aifc", "elsewhere/b.dat", "in/.cache/c.wav":
        soundfile.write(name, tone(1), RATE, format="AIFF")
    encode("in/film.mkv", "flac", with_video=True)
    for name in "in/a.txt", "in/b.txt", "in/broken.wav", "in/README":
        Path(name).write_text("not audio")
    os.symlink("../elsewhere", "in/linked"), os.symlink("../in", "elsewhere/back")
    os.mkfifo("in/pipe")
    found = [recording.path for recording in recordings_in(["in"], {})]
    assert found == ["in/a.aifc", "in/broken.wav", "in/film.mkv", "in/linked/b.dat"]
    assert all(count in caplog.text for count in ("2 .txt", "1 hidden", "2 with no suffix"))

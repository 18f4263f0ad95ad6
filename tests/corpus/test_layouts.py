"""Each layout that SpeechBrain's recipes write gives the samples that its recipe reads."""

import json
import pickle

import pytest
import soundfile
import torch
from speechbrain.dataio.dataio import read_audio_multichannel

from robust_sb.corpus.audio import AudioError, audio_info, audio_source, load_audio
from robust_sb.corpus.manifest import load_dataset

RATE = 8000
LEFT = torch.linspace(0, 1, 4 * RATE)
RIGHT = 1 - LEFT / 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, signal in {"l": LEFT, "r": RIGHT, "lr": torch.stack([LEFT, RIGHT], 1)}.items():
        soundfile.write(f"{name}.wav", signal, RATE, "FLOAT")


def first_entry(text, **options):
    with open("manifest", "w") as file:
        file.write(text)
    entry = next(iter(load_dataset("manifest", **options).data.values()))
    return pickle.loads(pickle.dumps(entry))  # As a spawned loader worker gets it.


LAYOUTS = {
    "Libriheavy": ("ID,duration,start,wav\na,0.5,1.37,l.wav", LEFT[10960:14960]),
    "whole start": ("ID,duration,start,wav\na,0.5,3.0,l.wav\nb,1,1.37,l.wav", LEFT[24000:28000]),
    "first start": ("ID,duration,start,wav\na,0.5,0.0,l.wav", LEFT[:4000]),
    "MEDIA": ("ID,duration,start,stop,wav\na,0.25,1.125,1.375,l.wav", LEFT[9000:11000]),
    "whole seconds": ("ID,duration,start,stop,wav\na,2,1,3,l.wav", LEFT[8000:24000]),
    "decimal commas": ("ID;start;end;wav\na;1,5;2,25;l.wav", LEFT[12000:18000]),
    "GigaSpeech": ("ID,wav,begin_time,end_time\na,l.wav,1.0,1.2", LEFT[8000:9600]),
    "times with commas": ("ID;wav;begin_time;end_time\na;l.wav;1;1,2", LEFT[8000:9600]),
    "GigaSpeech clips": ("ID,wav,begin_time,end_time\na,l.wav,100.5,104.5", LEFT),
    "UrbanSound8k": ("wav,start,end,ID\nl.wav,58.5,62.5,a", LEFT),
    "past the end": ("ID,duration,start,wav\na,4,58.5,l.wav", LEFT[:0]),
    "LJSpeech": ('{"a": {"wav": "l.wav", "duration": 4, "start": 0.1, "end": 3}}', LEFT[800:24000]),
    "end in samples": ("ID,wav,start,end\na,l.wav,800,1600", LEFT[800:1600]),
    "only an end": ("ID,wav,start,end\na,l.wav,,0.5", LEFT[:4000]),
    "VoxCeleb": ("ID,duration,wav,start,stop\na,4.0,l.wav,0,24000", LEFT[:24000]),
    "length in samples": ("ID,length,wav,start,stop\na,8000,l.wav,0,8000", LEFT[:8000]),
    "to the end": ("ID,wav,start,stop\na,l.wav,1600,-1", LEFT[1600:]),
    "Switchboard A": ("ID,start,stop,channel,wav\na,0,1600,A,lr.wav", LEFT[:1600]),
    "Switchboard B": ("ID,start,stop,channel,wav\na,0,1600,B,lr.wav", RIGHT[:1600]),
    "split already": ("ID,channel,wav\na,B,l.wav", LEFT),
    "numbered channel": ("ID,channel,wav\na,0,lr.wav", LEFT),
    "broadcaster": ("ID,channel,wav\na,BBC,lr.wav", (LEFT + RIGHT) / 2),
    "NeMo": ('{"audio_filepath": "l.wav", "duration": 4}\n' * 2, LEFT),
    "NeMo offset": ('{"audio_filepath": "l.wav", "offset": 3, "duration": 0.5}', LEFT[24000:28000]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_gives_its_own_samples(layout, caplog):
    text, expected = LAYOUTS[layout]
    source = audio_source(first_entry(text))
    assert torch.equal(load_audio(source, RATE), expected)
    assert audio_info(source).num_samples == len(expected) and not caplog.messages


@pytest.mark.parametrize("bounds", [{"start": 80, "stop": 160}, {"start": 0, "stop": -1}, {}])
def test_a_microphone_array_is_the_mean_of_what_stock_reads(bounds):
    wav = {"files": ["l.wav", "r.wav"], **bounds}
    source = audio_source(first_entry(json.dumps({"a": {"wav": wav}})))
    assert torch.equal(load_audio(source, RATE), read_audio_multichannel(wav).mean(1))


def test_a_recipes_own_arithmetic_still_works_on_the_columns():
    entry = first_entry("ID,start,wav,begin_time,channel\na,1.37,l.wav,2.50,A")
    assert entry == {"start": 1.37, "wav": "l.wav", "begin_time": "2.50", "channel": "A"}


@pytest.mark.parametrize(
    ("unit", "part"), [("seconds", slice(24000, 28000)), ("samples", slice(3, None))]
)
def test_the_unit_can_be_given(unit, part):
    entry = first_entry("ID,duration,start,wav\na,0.5,3.0,l.wav", segment_unit=unit)
    assert torch.equal(load_audio(audio_source(entry), RATE), LEFT[part])


@pytest.mark.parametrize(
    ("text", "doubt"),
    [("ID,start,wav\na,3,l.wav", "could be seconds"), ("ID,channel,wav\na,1,lr.wav", "from 0")],
)
def test_a_convention_that_may_not_be_the_files_is_logged(text, doubt, caplog):
    first_entry(text)
    assert doubt in caplog.text


def test_a_channel_or_an_array_that_the_files_do_not_have_is_refused():
    soundfile.write("short.wav", LEFT[:10], RATE)
    with pytest.raises(AudioError, match=r"lr\.wav has 2 channels"):
        load_audio({"file": "lr.wav", "channel": 2}, RATE)
    with pytest.raises(AudioError, match=r"short\.wav gives 10"):
        load_audio({"files": ["l.wav", "short.wav"]}, RATE)

import json
import logging
import shutil

import numpy as np
import pytest
import soundfile
import torch
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR

import robust_sb
from robust_sb.cli import main
from robust_sb.shipping import batching, recognisers
from robust_sb.shipping.inputs import windows
from tests.recipes import support
from tests.recipes.conftest import containing
from tests.recipes.support import RATE, noise


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with containing(folder):
        support.run(support.write_corpus(folder / "audio"), folder, number_of_epochs=1, lr=1e-7)
    return folder


@pytest.fixture
def command(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained / "audio", "audio")

    def transcribe(*words, model=trained / "pretrained"):
        logging.getLogger().handlers.clear()  # Those that the recipe has left.
        capsys.readouterr()
        status = main(["transcribe", str(model), *words])
        return status, *capsys.readouterr()

    return transcribe


def lines(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def alone(model, files, interface=EncoderASR):
    asr = interface.from_hparams(str(model), savedir="links")
    return {str(file): asr.transcribe_file(str(file)).strip() for file in files}


def test_each_file_of_a_folder_gets_its_text_alone_in_batches_by_seconds(
    command, trained, tmp_path, monkeypatch
):
    (tmp_path / "audio" / "._junk.wav").write_bytes(b"x")
    shapes, call = [], recognisers._SpeechBrain.__call__

    def noting(self, clips):
        shapes.append((len(clips), max(len(clip.samples) for clip in clips)))
        return call(self, clips)

    monkeypatch.setattr(recognisers._SpeechBrain, "__call__", noting)
    status, out, _ = command("audio", "audio/test0.wav", "--max-batch-seconds", "3")
    files = [file.relative_to(tmp_path) for file in tmp_path.glob("audio/[tv]*.wav")]
    expected = alone(trained / "pretrained", files)
    assert status == 0 and len(set(expected.values())) > 1
    assert sorted(out.splitlines()) == sorted(f"{k}\t{v}" for k, v in expected.items())
    assert all(rows * size <= 3 * RATE for rows, size in shapes) and len(shapes) < len(files) / 2
    assert [size for _, size in shapes] == sorted(size for _, size in shapes)


def test_bad_files_are_named_and_the_others_are_done(command, tmp_path):
    soundfile.write("nan.wav", np.full(900, np.nan), RATE, "FLOAT")
    soundfile.write("empty.wav", np.zeros(0), RATE)
    soundfile.write("sté\treo.flac", np.stack([noise(0.5, 44100)] * 2, 1), 44100)
    (tmp_path / "text.wav").write_text("no audio")
    files = ["nan.wav", "gone.wav", "empty.wav", "text.wav", "sté\treo.flac", "audio/test0.wav"]
    status, out, err = command(*files[:3], "--output", "out.jsonl", *files[3:])
    found = {line.pop("path"): line for line in lines("out.jsonl")}
    assert (status, out, found["empty.wav"]) == (1, "", {"text": ""})
    bad = {"nan.wav", "gone.wav", "text.wav"}
    assert {path: list(line) for path, line in found.items()} == {
        path: ["error" if path in bad else "text"] for path in files
    }
    assert all(f"robust-sb: {path}: " in err for path in bad)
    assert "sté" in (tmp_path / "out.jsonl").read_text(encoding="utf-8")


def test_a_file_on_which_the_model_raises_costs_only_itself(trained, monkeypatch):
    call = recognisers._SpeechBrain.__call__

    def fussy(self, clips):
        assert all(len(clip.samples) != 0.25 * RATE for clip in clips), "not that one"
        return call(self, clips)

    monkeypatch.setattr(recognisers._SpeechBrain, "__call__", fussy)
    results = list(robust_sb.transcribe(trained / "pretrained", trained / "audio" / "test.csv"))
    assert {r.id for r in results if r.error} == {"test1"} and len(results) == 5


def test_a_manifest_gives_a_line_for_each_segment(command, tmp_path, trained):
    rows = [
        "ID;wav;start;stop",
        "a;$data_root/test0.wav;0;4000",
        "b;$data_root/test0.wav;4000;7200",
    ]
    text = "\ufeff" + "\r\n".join(rows)
    (tmp_path / "list.csv").write_text(text, encoding="utf-8")
    assert command("list.csv", "--data_folder", "audio", "--output", "out.jsonl")[0] == 0
    samples = soundfile.read("audio/test0.wav")[0]
    for name, part in ("a", samples[:4000]), ("b", samples[4000:]):
        soundfile.write(f"{name}.wav", part, RATE)
    texts = alone(trained / "pretrained", ["b.wav", "a.wav"])
    expected = [{"path": "audio/test0.wav", "text": v, "id": k[0]} for k, v in texts.items()]
    assert lines("out.jsonl") == expected


def test_an_output_file_is_never_replaced_unasked(command, tmp_path):
    (output := tmp_path / "out.jsonl").write_text('{"audio_filepath": "audio/test0.wav"}\n')
    before = output.read_bytes()
    assert "add --overwrite" in command("audio", "--output", "out.jsonl")[2]
    assert "is also an input" in command("out.jsonl", "--output", "out.jsonl", "--overwrite")[2]
    assert command("audio", "--output", "out.jsonl", "--overwrite", model="audio")[0] == 2
    assert output.read_bytes() == before
    assert command("audio/test1.wav", "--output", "out.jsonl", "--overwrite")[0] == 0
    assert [line["path"] for line in lines(output)] == ["audio/test1.wav"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "holds no audio file"),
        (["gone.csv"], "Cannot read the manifest"),
        (["a.wav", "--device", "quantum"], "Cannot use the device"),
        (["a.wav", "--max-batch-seconds", "0"], "must be above 0"),
        (["a.wav", "--output", "gone/out.jsonl"], "no folder gone"),
        (["a.wav", "--fast"], "--fast is not an option"),
    ],
)
def test_what_keeps_it_from_starting_is_named(command, words, message):
    shutil.rmtree("audio")
    status, _, err = command(*words)
    assert status == 2 and message in err


def test_a_training_folder_is_not_taken_for_a_model(command, trained):
    status, _, err = command("audio", model=trained)
    assert status == 2 and "is not written for EncoderASR" in err


@pytest.mark.parametrize(("rate", "context"), [(8000, 1), (11025, 0.05)])
def test_windows_cover_a_recording_once_and_hand_over_in_its_pauses(tmp_path, rate, context):
    sounds = [np.random.default_rng(n).normal(0, 0.1, n) for n in range(9000, 19000, 500)]
    words = [np.r_[sound, np.zeros(rate // 3)] for sound in sounds]
    soundfile.write(path := tmp_path / "long.flac", np.concatenate(words), rate)
    whole = robust_sb.corpus.audio.load_audio(path, RATE)
    clips = list(windows(path, RATE, 8, context))
    own = [clip.samples[clip.start : clip.stop] for clip in clips]
    assert len(clips) > 3 and max(len(clip.samples) for clip in clips) <= 8 * RATE + 1
    assert sum(map(len, own)) == pytest.approx(len(whole), abs=len(clips))
    assert all(abs(clip.start - context * RATE) < 2 for clip in clips[1:])
    assert all(part[-400:].abs().max() < 1e-3 for part in own)
    assert rate != RATE or torch.cat(own).equal(whole)


def test_a_long_recording_gets_each_word_once_and_the_command_says_how(
    command, trained, monkeypatch, caplog
):
    asr = EncoderASR.from_hparams(str(trained / "pretrained"), savedir="links")
    go = asr.tokenizer.piece_to_id("g")

    class Loudness(torch.nn.Module):  # It hears a letter in each burst of noise.
        def forward(self, wavs, lengths=None):
            is_loud = wavs[:, : wavs.size(1) // 80 * 80].unflatten(1, (-1, 80)).abs().amax(2) > 0.01
            return torch.nn.functional.one_hot(is_loud * go, go + 1).float()

    asr.mods.encoder = Loudness()
    burst = np.r_[np.random.default_rng(0).normal(0, 0.2, 2000), np.zeros(2400)]
    soundfile.write("long.wav", np.tile(burst, 100), RATE)
    (result,) = batching.transcribe(asr, "long.wav")
    assert result.text.replace(" ", "") == "g" * 100
    assert "'long.wav' lasts 55 s, so it is decoded in overlapping windows" in caplog.text


def test_a_joint_model_transcribes_too(command, tmp_path):
    support.run(tmp_path / "audio", "joint", "branchformer_large.yaml", number_of_epochs=1)
    files = [f"audio/test{i}.wav" for i in range(5)]
    found = dict(
        line.split("\t") for line in command(*files, model="joint/pretrained")[1].splitlines()
    )
    assert found == alone("joint/pretrained", files, EncoderDecoderASR)

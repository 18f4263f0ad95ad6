import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR

import robust_sb
from robust_sb.cli import main
from robust_sb.shipping import recognisers
from robust_sb.shipping.inputs import TranscribeError
from tests.recipes import support
from tests.recipes.conftest import containing
from tests.recipes.support import RATE, noise


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with containing(folder):
        support.run(support.write_corpus(folder / "audio"), folder, number_of_epochs=1, lr=1e-7)
    weights = torch.load(folder / "pretrained" / "model.ckpt")
    next(reversed(weights.values())).zero_()[:4] = -9  # With only letters, it has much to say.
    torch.save(weights, folder / "pretrained" / "model.ckpt")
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

    transcribe.model = trained / "pretrained"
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
    shapes, call = [], recognisers.SpeechBrain.__call__

    def noting(self, clips):
        shapes.append((len(clips), max(len(clip.samples) for clip in clips)))
        return call(self, clips)

    monkeypatch.setattr(recognisers.SpeechBrain, "__call__", noting)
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
    call = recognisers.SpeechBrain.__call__

    def fussy(self, clips):
        assert all(len(clip.samples) != 0.25 * RATE for clip in clips), "not that one"
        return call(self, clips)

    monkeypatch.setattr(recognisers.SpeechBrain, "__call__", fussy)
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
    assert "Add --resume or --overwrite" in command("audio", "--output", "out.jsonl")[2]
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
        (["a.wav", "--output", "o.srt"], "Name it o.jsonl"),
        (["a.wav", "--resume"], "needs the --output"),
        (["a.wav", "--channel", "left"], "a number from 0, or 'each'"),
        (["a.wav", "--language", "en"], "Only Whisper and MMS"),
        (["a.wav", "--fast"], "--fast is not an option"),
    ],
)
def test_what_keeps_it_from_starting_is_named(command, words, message):
    shutil.rmtree("audio")
    status, _, err = command(*words)
    assert status == 2 and message in err


def test_a_training_folder_is_not_taken_for_a_model(command, trained):
    status, _, err = command("audio", model=trained)
    assert status == 2 and f"Give {trained / 'pretrained'}" in err


def test_a_long_recording_gets_each_word_once(command, trained):
    asr = EncoderASR.from_hparams(str(trained / "pretrained"), savedir="links")
    go = asr.tokenizer.piece_to_id("g")

    class Loudness(torch.nn.Module):  # It hears a letter in each burst of noise.
        def forward(self, wavs, lengths=None):
            is_loud = wavs[:, : wavs.size(1) // 80 * 80].unflatten(1, (-1, 80)).abs().amax(2) > 0.01
            return torch.nn.functional.one_hot(is_loud * go, go + 1).float()

    asr.mods.encoder = Loudness()
    burst = np.r_[np.random.default_rng(0).normal(0, 0.2, 2000), np.zeros(2400)]
    soundfile.write("long.wav", np.tile(burst, 100), RATE)
    (result,) = robust_sb.transcribe(asr, "long.wav")
    assert result.text.replace(" ", "") == "g" * 100


def test_a_joint_model_transcribes_too(command, tmp_path):
    support.run(tmp_path / "audio", "joint", "branchformer_large.yaml", number_of_epochs=1)
    files = [f"audio/test{i}.wav" for i in range(5)]
    found = dict(
        line.split("\t") for line in command(*files, model="joint/pretrained")[1].splitlines()
    )
    assert found == alone("joint/pretrained", files, EncoderDecoderASR)


@pytest.mark.parametrize("kept", [0, 1, 9, 40, 100, -2, -1])
def test_a_stopped_job_goes_on_from_wherever_its_output_was_cut(command, monkeypatch, kept):
    Path("audio/zwölf.wav").write_text("not yet audio")
    assert command("audio", "--output", "out.jsonl")[0] == 1
    stopped = Path("out.jsonl").read_bytes()[:kept]
    shutil.copy("audio/test0.wav", "audio/zwölf.wav")
    assert command("audio", "--output", "whole.jsonl")[0] == 0
    Path("out.jsonl").write_bytes(stopped)
    results = robust_sb.transcribe(command.model, "audio", output="out.jsonl", resume=True)
    done = stopped.count(b'"text"') - (b'"text"' in stopped.split(b"\n")[-1] and kept != -1)
    assert len(list(results)) == len(lines("whole.jsonl")) - done
    assert sorted(lines("out.jsonl"), key=str) == sorted(lines("whole.jsonl"), key=str)


@pytest.mark.parametrize("text", ["my notes", '{"audio_filepath": "a.wav"}\n'])
def test_resuming_leaves_another_kind_of_file_alone(command, text):
    Path("out.jsonl").write_text(text)
    assert "is not an output of" in command("audio", "--output", "out.jsonl", "--resume")[2]
    assert Path("out.jsonl").read_text() == text


def test_a_channel_is_taken_by_itself_and_a_mix_that_cancels_is_an_error(command):
    left, right = (soundfile.read(f"audio/test{i}.wav")[0][:2000] for i in (0, 3))
    files = {"left": left, "right": right, "call": np.c_[left, right], "odd": np.c_[left, -left]}
    for name, samples in files.items():
        soundfile.write(f"{name}.wav", samples, RATE)
    texts = list(alone(command.model, ["left.wav", "right.wav"]).values())
    assert texts[0] != texts[1]
    assert command("call.wav", "--channel", "1")[1] == f"call.wav\t{texts[1]}\n"
    command("call.wav", "--channel", "each", "--output", "out.jsonl")
    assert lines("out.jsonl") == [
        {"path": "call.wav", "text": texts[i], "channel": i} for i in (0, 1)
    ]
    assert "none is number 2" in command("call.wav", "--channel", "2")[2]
    status, _, err = command("odd.wav")
    assert status == 1 and "channels cancel" in err
    assert command("odd.wav", "--channel", "0")[1] == f"odd.wav\t{texts[0]}\n"


def test_nemo_s_manifest_is_read_from_elsewhere_and_scored(command):
    texts = alone(command.model, ["audio/test0.wav", "audio/test3.wav"])
    references = [f"{text.upper()}, extra!" for text in texts.values()]
    rows = [
        {"audio_filepath": Path(file).name, "duration": None, "text": text}
        for file, text in zip(texts, references, strict=True)
    ]
    Path("audio/nemo.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, err = command("audio/nemo.jsonl")
    assert status == 0 and {line.split("\t")[1] for line in out.splitlines()} == {*texts.values()}
    assert f"WER: {200 / len(' '.join(references).split()):.2f}% on 2 utterances" in err


def test_digital_silence_has_no_text_whatever_the_model_would_write(command, monkeypatch):
    monkeypatch.setattr(recognisers.SpeechBrain, "__call__", lambda _, clips: ["you"] * len(clips))
    soundfile.write("zeros.wav", np.zeros(RATE), RATE)
    assert command("zeros.wav", "audio/test0.wav")[1] == "audio/test0.wav\tyou\nzeros.wav\t\n"


def test_the_precision_is_autocast_s(command):
    asr, seen = EncoderASR.from_hparams(str(command.model), run_opts={"device": "cpu"}), []
    asr.hparams.ctc_lin.register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    for precision in "fp32", "bf16":
        assert next(robust_sb.transcribe(asr, "audio/test0.wav", precision=precision)).text
    assert seen == [torch.float32, torch.bfloat16]


def edited(model, pattern):
    shutil.copytree(model, "edited")
    text, count = re.subn(pattern, "", Path("edited/hyperparams.yaml").read_text())
    assert count == 1
    Path("edited/hyperparams.yaml").write_text(text)
    return "edited"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model", "no weights into modules.encoder.CNN"),
        ("normalize", "no weights into modules.encoder.normalize"),
        ("tokenizer", "tokenizer is empty"),
    ],
)
def test_a_model_whose_pretrainer_leaves_a_part_out_is_refused(command, name, message):
    model = edited(command.model, rf"(?s)\n +{name}: !ref <{name}>(?!.*pretrainer)")
    with pytest.raises(TranscribeError, match=message):
        robust_sb.transcribe(model, "audio")


def test_a_file_that_lacks_some_of_the_weights_is_refused(command):
    shutil.copytree(command.model, "edited")
    weights = torch.load("edited/model.ckpt")
    weights.popitem()
    torch.save(weights, "edited/model.ckpt")
    assert "no weights into modules.encoder.ctc_lin" in command("audio", model="edited")[2]


def test_a_model_with_no_audio_normalizer_hears_its_own_rate(command):
    model = edited(command.model, r"audio_normalizer: .*\n")
    assert command("audio", model=model)[1] == command("audio")[1]

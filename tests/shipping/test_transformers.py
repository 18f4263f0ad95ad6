"""Whisper hears only the speech, in one language, and a model that cannot be right is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import robust_sb
from robust_sb.corpus.audio import load_audio
from robust_sb.shipping import recognisers
from robust_sb.shipping.inputs import TranscribeError
from tests.integrations import tiny
from tests.integrations.tiny import transformers
from tests.recipes.support import RECIPE

RATE = 16000
SPEECH = load_audio(RECIPE / "demo_corpus" / "example.wav", RATE).numpy()


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.003, seconds * RATE)


def transcribed(model, samples, **options):
    soundfile.write("a.wav", samples, RATE, "FLOAT")
    (result,) = robust_sb.transcribe(model, "a.wav", device="cpu", **options)
    return result


@pytest.fixture
def whisper(tmp_path):
    folder = tiny.saved_whisper(tmp_path / "whisper")
    ids = json.loads(Path(folder, "vocab.json").read_text())
    transformers.GenerationConfig(
        decoder_start_token_id=ids["<|startoftranscript|>"],
        **dict.fromkeys(("pad_token_id", "eos_token_id"), ids["<|endoftext|>"]),
        lang_to_id={"<|en|>": ids["<|en|>"], "<|startoflm|>": ids["<|startoflm|>"]},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        suppress_tokens=[0, *range(8, len(ids))],  # So it writes on and on, as for silence.
        is_multilingual=True,
        max_length=8,
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def heard(monkeypatch):
    """The language and the samples of each clip that Whisper is given."""
    found, call = [], recognisers.Whisper.__call__

    def noting(self, clips):
        found.extend((self.language, clip.samples) for clip in clips)
        return call(self, clips)

    monkeypatch.setattr(recognisers.Whisper, "__call__", noting)
    return found


def test_a_clip_gets_transformers_own_text(whisper):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(whisper)(SPEECH, sampling_rate=RATE)
    tokens = model.generate(torch.tensor(np.array(inputs.input_features)))
    text = transformers.AutoTokenizer.from_pretrained(whisper).decode(
        tokens[0], skip_special_tokens=True
    )
    assert transcribed(whisper, SPEECH).text == text != ""


@pytest.mark.parametrize("seconds", [0, 2, 40])
def test_zeros_hiss_and_hum_give_no_text(whisper, seconds):
    hum = np.sin(np.arange(seconds * RATE) * 2 * np.pi * 50 / RATE) / 10
    assert [transcribed(whisper, x).text for x in (0 * hum, hiss(seconds), hum)] == [""] * 3


def test_long_pauses_are_left_out_and_no_speech_is(whisper, heard):
    assert transcribed(whisper, np.r_[SPEECH, hiss(70), SPEECH]).text
    ((_, samples),) = heard
    assert len(samples) < 2 * len(SPEECH) + 2 * RATE
    assert float(samples.square().sum()) == pytest.approx(2 * np.square(SPEECH).sum(), 0.01)


def test_a_recording_has_one_language(whisper, heard, monkeypatch):
    kind, asked = transformers.WhisperForConditionalGeneration, []
    english = json.loads(Path(whisper, "vocab.json").read_text())["<|en|>"]
    monkeypatch.setattr(
        kind, "detect_language", lambda *_, **__: asked.append(1) or torch.tensor([english])
    )
    long = np.tile(SPEECH, 70 * RATE // len(SPEECH))
    assert transcribed(whisper, long).text and len(heard) > 2
    assert transcribed(whisper, long, language="English").text
    assert {language for language, _ in heard} == {"<|en|>"} and len(asked) == 1
    with pytest.raises(TranscribeError, match="knows no language 'xx'"):
        transcribed(whisper, long, language="xx")


def test_floats_on_the_scale_of_integers_are_an_error(whisper):
    assert "Scale them" in transcribed(whisper, SPEECH * 32768).error


def test_whisper_with_no_tokenizer_is_refused(whisper):
    for name in "vocab.json", "merges.txt", "tokenizer_config.json":
        Path(whisper, name).unlink()
    with pytest.raises(TranscribeError, match="has no tokenizer"):
        transcribed(whisper, SPEECH)


def saved_ctc(vocabulary, **options):
    folder = tiny.saved(Path("ctc"), "Wav2Vec2ForCTC", "layer", **options)
    Path("vocab.json").write_text(json.dumps(vocabulary))
    language = {"target_lang": "eng"} if "eng" in vocabulary else {}
    transformers.Wav2Vec2CTCTokenizer("vocab.json", **language).save_pretrained(folder)
    return folder


def indexed(letters):
    return {token: i for i, token in enumerate(["<pad>", *letters])}


def test_a_vocabulary_with_no_delimiter_gets_no_space_at_a_handover():
    text = transcribed(saved_ctc(indexed("一二三四")), hiss(35)).text
    assert len(text) > 9 and " " not in text


def test_a_head_that_was_never_trained_is_refused():
    folder = saved_ctc(indexed("|abc"))
    config = Path(folder, "config.json").read_bytes()
    tiny.saved(Path(folder), "Wav2Vec2Model", "layer")
    Path(folder, "config.json").write_bytes(config)
    with pytest.raises(TranscribeError, match="no weights for lm_head"):
        transcribed(folder, SPEECH)


def test_the_language_picks_mms_s_adapter_and_vocabulary():
    from safetensors.torch import save_file

    folder = saved_ctc({"eng": indexed("|abc"), "ell": indexed("|αβγ")}, adapter_attn_dim=2)
    model = transformers.AutoModelForCTC.from_pretrained(folder)
    weights = {name: torch.zeros_like(weight) for name, weight in model._get_adapters().items()}
    weights["lm_head.bias"][3] = 1
    save_file(weights, f"{folder}/adapter.ell.safetensors")
    assert set(transcribed(folder, SPEECH).text) <= set(" abc")
    assert transcribed(folder, SPEECH, language="ell").text == "β"

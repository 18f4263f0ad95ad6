"""transformers' `pipeline` and `Trainer`, as docs/inference.md shows them."""

import copy
import json
import re
from pathlib import Path

import pytest
import soundfile
import torch

import robust_sb
from tests.integrations import tiny
from tests.integrations.tiny import transformers


def blocks(test):
    page = (Path(__file__).parents[2] / "docs" / "inference.md").read_text(encoding="utf-8")
    return re.findall(rf"{test}\.py -->\n```\w+\n(.*?)```", page, re.DOTALL)


SIZES = (9000, 4000, 6100, 5000)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tiny.saved(tmp_path / "model", "Wav2Vec2ForCTC", mask_time_prob=0.0)
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "a": 2, "b": 3, "c": 4}))
    transformers.Wav2Vec2CTCTokenizer("vocab.json").save_pretrained(folder)
    x = tiny.batch(SIZES)[0]
    namespace = {"clips": [row[:size].numpy() for row, size in zip(x, SIZES, strict=True)]}
    code = blocks("test_pipelines")[0].replace("facebook/wav2vec2-base-960h", folder)
    exec(code, namespace)
    return namespace | {"stock": transformers.pipeline("automatic-speech-recognition", folder)}


def test_a_pipeline_gives_each_clip_of_a_batch_what_stock_gives_it_alone(namespace):
    stock, clips = namespace["stock"], namespace["clips"]
    assert namespace["results"] == [stock(clip) for clip in clips] != stock(clips, batch_size=8)


def test_the_trainer_takes_the_steps_that_single_clips_give(namespace):
    pytest.importorskip("accelerate")
    stock, rows = namespace["stock"], []
    for clip, labels in zip(namespace["clips"], ([2, 3], [4], [3, 3, 2], [2]), strict=True):
        rows.append({"input_values": clip, "labels": labels})
    before = copy.deepcopy(namespace["asr"].model.lm_head.weight)
    exec(blocks("test_pipelines")[1], namespace := namespace | {"rows": rows})
    alone = 0
    for row in rows:
        inputs = stock.feature_extractor(row["input_values"], sampling_rate=16000)
        labels = torch.tensor([row["labels"]])
        alone += stock.model(**inputs.convert_to_tensors("pt"), labels=labels).loss.item()
    trainer = namespace["trainer"]
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(alone, rel=1e-4)
    assert not trainer.model.lm_head.weight.equal(before)


def test_transcribe_gives_each_file_what_the_pipeline_gives_it_alone(namespace, tmp_path):
    expected = {}
    for number, clip in enumerate(namespace["clips"]):
        soundfile.write(path := f"{number}.wav", clip, 16000, "FLOAT")
        expected[path] = namespace["stock"](clip)["text"]
    assert {r.path: r.text for r in robust_sb.transcribe(tmp_path / "model", expected)} == expected
    with pytest.raises(ValueError, match="Give a model with a CTC head, or Whisper"):
        robust_sb.transcribe(tiny.saved(tmp_path / "headless"), expected)

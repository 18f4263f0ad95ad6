import csv
import shutil

import pytest
import soundfile
import torch

from tests.recipes.support import RATE, complaints, log, noise, run, scored_ids, weights

SPEAKERS = {"train": [f"s{index}" for index in range(7)], "test": ["t0"]}


@pytest.fixture
def an4(tmp_path):
    root = tmp_path / "home" / "an4-main"
    (root / "etc").mkdir(parents=True)
    for split, speakers in SPEAKERS.items():
        marks = ("<s> ", " </s>") if split == "train" else ("", "")
        lines = []
        for speaker in speakers:
            (folder := root / "wav" / split / speaker).mkdir(parents=True)
            soundfile.write(folder / f"an1_{speaker}.wav", noise(0.5), RATE)
            lines.append(f"{marks[0]}NO  GO{marks[1]} (an1_{speaker})\r\n")
        (root / "etc" / f"an4_{split}.transcription").write_text("".join(lines) + "\n")
    return root


def test_it_is_downloaded_split_by_speaker_and_tested_as_a_mean(an4, tmp_path, output):
    shutil.make_archive(tmp_path / "an4", "zip", an4.parent)
    settings = {"data_url": (tmp_path / "an4.zip").as_uri(), "lr": 0.01, "preflight": False}
    settings["test_beam_size"] = 2  # SpeechBrain 1.0.0 needs twice as many units as beams.
    run(tmp_path / "data", output, "an4.yaml", number_of_epochs=3, avg_checkpoints=3, **settings)
    assert [path.name for path in (tmp_path / "data").iterdir()] == [an4.name]
    assert scored_ids(output) == ["an1_t0"] and complaints(output) == []
    train, valid = (
        list(csv.DictReader(log(output, f"{split}.csv").splitlines()))
        for split in ("train", "valid")
    )
    assert [(row["spk_id"], row["wrd"]) for row in valid] == [("s5", "NO GO")]
    assert [row["spk_id"] for row in train] == ["s0", "s1", "s2", "s3", "s4", "s6"]

    epochs = [torch.load(file)["2.w.weight"] for file in output.glob("save/*/model.ckpt")]
    mean = torch.stack(epochs).unique(dim=0).mean(0)  # The last epoch is saved twice.
    torch.testing.assert_close(weights(output)["2.w.weight"], mean)
    assert not any(torch.allclose(mean, epoch) for epoch in epochs)


def test_a_missing_recording_is_named(an4, output):
    next(an4.glob("wav/*/s2/*.wav")).unlink()
    with pytest.raises(ValueError, match=r"\(an1_s2\)' names no .wav file"):
        run(an4, output, "an4.yaml")

import csv
import json
import logging
import re
import shutil

import pytest
import soundfile

from robust_sb import cli
from tests.recipes.support import RATE, RECIPE, arguments, log, noise, run, scored_ids


@pytest.fixture
def recordings(tmp_path):
    folder = tmp_path / "home" / "dataset-1.0.10" / "recordings"
    folder.mkdir(parents=True)
    for digit, seconds in [(1, 0.3), (2, 0.7)]:
        for take in (0, 4, 5, 9, 10, 49):
            soundfile.write(folder / f"{digit}_voice_{take}.wav", noise(seconds), RATE)
    return folder


@pytest.fixture
def url(recordings, tmp_path):
    (recordings.parent / "README.md").write_text("not a clip")
    shutil.make_archive(tmp_path / "fsdd", "zip", tmp_path / "home")
    return (tmp_path / "fsdd.zip").as_uri()


def test_a_missing_dataset_is_downloaded_once_and_split_by_take(url, tmp_path, output):
    settings = {"data_url": url, "number_of_epochs": 1}
    run(tmp_path / "data", output, "fsdd.yaml", **settings)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["recordings"]
    assert scored_ids(output) == ["1_voice_0", "1_voice_4", "2_voice_0", "2_voice_4"]
    for split, takes in [("valid", ("5", "9")), ("train", ("10", "49"))]:
        rows = csv.DictReader((output / f"{split}.csv").read_text().splitlines())
        assert {(row["ID"], row["duration"], row["wrd"]) for row in rows} == {
            (f"{digit}_voice_{take}", seconds, word)
            for digit, seconds, word in [(1, "0.3", "one"), (2, "0.7", "two")]
            for take in takes
        }
    (tmp_path / "fsdd.zip").unlink()
    run(tmp_path / "data", output, "fsdd.yaml", **settings)


def test_the_recordings_are_found_from_their_folder_and_the_two_above(recordings):
    from prepare_fsdd import find_recordings

    for folder in (recordings, *recordings.parents[:2]):
        assert find_recordings(folder) == recordings


@pytest.mark.parametrize("kept", [None, 500])
def test_a_failed_download_says_what_to_do_and_leaves_nothing(url, tmp_path, kept):
    from download import find_or_download
    from prepare_fsdd import find_recordings

    archive = tmp_path / "fsdd.zip"
    archive.unlink() if kept is None else archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(RuntimeError, match="--data_folder"):
        find_or_download(find_recordings, tmp_path / "data", url)
    assert list((tmp_path / "data").iterdir()) == []


def test_compare_scores_the_recipe_with_stocks_layers_in_place_of_ours(recordings, output, capsys):
    settings = {"number_of_epochs": 1, "length_aware": False, "dynamic_batching": False}
    run(recordings, output, "fsdd.yaml", **settings)
    logged = re.search(r"valid WER: ([^,]+),", log(output, "train_log.txt"))[1]
    logging.getLogger().handlers.clear()  # As at the end of its process.
    capsys.readouterr()
    words = arguments(recordings, output, "fsdd.yaml", **settings)
    assert cli.main(["compare", "--json", "--batch-size=2", str(RECIPE / "train.py"), *words]) == 0
    rows = {(r["policy"], r["batching"]): r for r in json.loads(capsys.readouterr().out)["rows"]}
    assert rows["stock", "alone"]["crashed"] > rows["zeros", "alone"]["crashed"] == 0
    assert rows["zeros", "sorted"]["score"] == pytest.approx(float(logged), rel=0.01)


def test_silence_follows_training_clips_and_no_others(recordings, output, monkeypatch):
    from model import Recognizer

    ends, forward = {True: [], False: []}, Recognizer.forward

    def watched(self, wavs, lengths=None, *args):
        if lengths is not None:
            last = (lengths * wavs.size(1)).round().long()
            rows = zip(wavs, last, strict=True)
            ends[self.training] += [not wav[n - 50 : n].any() for wav, n in rows]
        return forward(self, wavs, lengths, *args)

    for path in recordings.iterdir():
        soundfile.write(path, noise(0.5) + 0.1, RATE)
    monkeypatch.setattr(Recognizer, "forward", watched)
    run(recordings, output, "fsdd.yaml", number_of_epochs=3, min_valid_duration=0)
    assert set(ends[True]) == {True, False}
    assert set(ends[False]) == {False}

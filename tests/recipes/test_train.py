import csv
import json
import os
import re
import shlex

import numpy as np
import pytest
import torch

from tests.recipes.support import (
    RATE,
    RECIPE,
    clips,
    complaints,
    log,
    noise,
    run,
    scored_ids,
    spoilt,
    weights,
    with_stock_classes,
    write_corpus,
)

TEST_IDS = [f"test{index}" for index in range(5)]
BOTH = pytest.mark.parametrize("yaml", ["demo.yaml", "branchformer_large.yaml"])


def stock(tmp_path, yaml="demo.yaml"):
    return with_stock_classes(RECIPE / "hparams" / yaml, tmp_path / yaml)


@BOTH
def test_stock_classes_train_an_epoch_and_fail_at_validation(corpus, output, tmp_path, yaml):
    with pytest.raises(RuntimeError, match="Padding size should be less") as failure:
        run(corpus, output, stock(tmp_path, yaml), preflight=False, min_valid_duration=0)
    assert "_fit_valid" in [entry.name for entry in failure.traceback]


@BOTH
def test_robust_classes_finish_and_score_every_utterance(corpus, output, capsys, yaml):
    run(corpus, output, yaml)
    assert scored_ids(output) == TEST_IDS
    assert complaints(output) == []
    assert log(output, "train_log.txt").count("valid scored: 4, valid filtered: 0") == 2
    wer = re.match(r"%WER (\S+)", log(output, "wer_test.txt"))[1]
    printed = capsys.readouterr()
    assert "\r" not in printed.err  # No progress bar, since this is no terminal.
    score, _, command = printed.out.splitlines()[-3:]
    assert score == f"Test WER: {wer}% on 5 utterances"
    _, verb, model, audio = shlex.split(command)
    assert (verb, model) == ("transcribe", str(output / "pretrained"))
    assert os.path.isfile(audio)


@pytest.mark.parametrize("threshold", [0.6, "auto"])
def test_the_sampler_alone_gets_stock_classes_through_validation(
    corpus, output, tmp_path, threshold
):
    with pytest.raises(RuntimeError, match="Padding size should be less") as failure:
        run(corpus, output, stock(tmp_path), preflight=False, min_valid_duration=threshold)
    assert "evaluate" in [entry.name for entry in failure.traceback]  # Test is never filtered.
    assert len(re.findall(r"valid WER: .*valid filtered: 2", log(output, "train_log.txt"))) == 2
    assert "shorter than 0.6 s, 2 in all: ['valid0', 'valid1']" in log(output)


def test_a_threshold_leaves_the_test_split_whole(corpus, output):
    run(corpus, output, min_valid_duration=0.6, min_train_duration=0.8, number_of_epochs=1)
    assert scored_ids(output) == TEST_IDS


def test_preflight_stops_stock_classes_before_any_training(corpus, output, tmp_path):
    with pytest.raises(RuntimeError, match="valid0"):
        run(corpus, output, stock(tmp_path), min_valid_duration=0)
    assert "Going into epoch" not in log(output)


def test_preflight_and_auto_leave_the_run_bit_identical(corpus, tmp_path):
    run(corpus, tmp_path / "with")
    run(corpus, tmp_path / "without", preflight=False, min_valid_duration=0)
    torch.testing.assert_close(
        weights(tmp_path / "with"), weights(tmp_path / "without"), rtol=0, atol=0
    )


def odd_clips(split):
    return {
        f"{split}_empty": (np.zeros(0), "go"),
        f"{split}_10ms": (noise(0.01), "o"),
        f"{split}_silent": (np.zeros(RATE // 2), "no"),
        f"{split}_no_text": (noise(0.4), ""),
        f"{split}_wordy": (noise(0.1), "go on no go on no go"),
        **clips(split, 0.7),
    }


@pytest.mark.parametrize("batch_size", [1, 3])
@BOTH
def test_odd_utterances_are_survived_named_and_scored(tmp_path, output, yaml, batch_size):
    splits = {split: odd_clips(split) for split in ("train", "valid", "test")}
    sizes = {"batch_size": batch_size, "eval_batch_size": batch_size, "dynamic_batching": False}
    corpus = write_corpus(tmp_path / "corpus", **splits)
    brain = run(corpus, output, yaml, min_valid_duration=0, number_of_epochs=1, **sizes)
    assert all(tensor.isfinite().all() for tensor in weights(output).values())
    assert scored_ids(output) == sorted(splits["test"])
    assert brain.results["test_empty"] == ["go", ""]
    assert "nan" not in log(output, "train_log.txt")
    for split in splits:
        for kind, name in [
            ("empty audio", "empty"),
            ("audio of one frame at most", "10ms"),
            ("digital silence", "silent"),
            ("empty transcript", "no_text"),
            ("transcript too long for its audio", "wordy"),
        ]:
            assert re.search(f"{split}: {kind}, .*'{split}_{name}'", log(output))


@pytest.mark.slow
@BOTH
def test_hypotheses_do_not_depend_on_the_batch_size(corpus, output, yaml):
    together = run(corpus, output, yaml, eval_batch_size=5, number_of_epochs=1).results
    assert run(corpus, output, yaml, eval_batch_size=1, number_of_epochs=1).results == together
    assert len({hypothesis for _, hypothesis in together.values()}) > 1


def test_bad_audio_is_named_once_and_the_run_is_the_one_without_it(tmp_path, output):
    good = {split: clips(split, 0.5, 0.6, 0.9) for split in ("train", "valid", "test")}
    values = {"train": np.nan, "valid": 1e29, "test": np.inf}
    bad = {split: good[split] | {f"{split}_bad": spoilt(1, values[split])} for split in good}
    # One batch holds a whole split, so only the order of its rows differs between the two runs.
    settings = {"batch_size": 4, "eval_batch_size": 4, "dynamic_batching": False, "augment": False}
    settings |= {"preflight": False, "min_valid_duration": 0}
    clean = run(write_corpus(tmp_path / "good", **good), tmp_path / "clean", **settings)
    brain = run(write_corpus(tmp_path / "bad", **bad), output, **settings)
    assert brain.results == clean.results
    for name in ("glob_mean", "glob_std"):
        torch.testing.assert_close(*(getattr(b.hparams.normalize, name) for b in (brain, clean)))
    lines = log(output, "train_log.txt")
    assert re.sub(r", \w+ left out: 1", "", lines) == log(tmp_path / "clean", "train_log.txt")
    assert lines.count("left out: 1") == 5
    assert [log(output).count(f"'{split}_bad'") for split in good] == [1, 1, 1]


def test_bad_audio_in_the_batches_that_preflight_tries_does_not_stop_the_run(tmp_path, output):
    splits = {s: clips(s, 0.5, 0.6, 0.7) | {f"{s}_bad": spoilt(1)} for s in ("train", "test")}
    run(write_corpus(tmp_path / "corpus", **splits), output, number_of_epochs=1)
    assert scored_ids(output) == TEST_IDS[:3]
    assert [log(output).count(f"'{split}_bad'") for split in splits] == [1, 1]


def test_a_json_transcript_may_be_a_list_of_words(tmp_path):
    from data import read_split, transcripts

    texts = {"list": ["zero", "please"], "none": [], "text": " zero  please", "number": 7}
    entries = {name: {"duration": 1, "wav": "a.wav", "wrd": text} for name, text in texts.items()}
    (tmp_path / "train.json").write_text(json.dumps(entries))
    hparams = {"train_csv": tmp_path / "train.json", "data_folder": ".", "text_key": "wrd"}
    expected = {"list": "zero please", "none": "", "text": "zero please", "number": "7"}
    assert transcripts(read_split(hparams, "train"), "wrd") == expected


def test_spreadsheet_manifests_stereo_and_other_rates_are_read(tmp_path, output):
    def tone(rate):
        return 0.25 * np.sin(2 * np.pi * 200 * np.arange(rate // 2) / rate)

    stereo = np.stack([2 * tone(44100), 0 * tone(44100)], axis=1)
    corpus = write_corpus(tmp_path / "corpus", test={"cd": (stereo, "café", 44100)})
    manifest = "Id;Duration;Wav;Wrd\r\n\r\ncd;0,5;$data_root/cd.wav;café\r\n"
    (corpus / "test.csv").write_bytes(manifest.encode("utf-8-sig"))
    brain = run(corpus, output, number_of_epochs=1)
    assert brain.results["cd"][0] == "café"
    heard = brain.hparams.test_loader.dataset[0]["sig"]
    np.testing.assert_allclose(heard[50:-50], tone(RATE)[50:-50], atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"text_key": "words"}, ValueError, "'train0' has no 'words'"),
        ({"output_neurons": 6}, ValueError, "output_neurons is 6.*need 8"),
        ({"token_type": "phone"}, ValueError, "token_type must be one of"),
        ({"min_valid_duration": 9600}, ValueError, "seconds, not samples"),
        ({"number_of_epochs": 0}, FileNotFoundError, "no validated checkpoint"),
    ],
)
def test_bad_settings_name_their_cause(corpus, output, overrides, error, message):
    with pytest.raises(error, match=message):
        run(corpus, output, **overrides)


def test_the_demo_corpus_is_found_from_any_folder():
    import train

    hparams = train.load_hparams(str(RECIPE / "hparams" / "demo.yaml"), "")
    dataset = train.read_split(hparams, "test")
    train.add_pipelines(dataset, hparams, tokenizer=type("Units", (), {"encode": lambda _: []}))
    assert len(dataset[7]["sig"]) == round(dataset.data[dataset[7]["id"]]["duration"] * RATE)


def test_the_demo_corpus_is_small_mixed_and_tests_on_unseen_voices():
    folder = RECIPE / "demo_corpus"
    assert sum(file.stat().st_size for file in folder.rglob("*")) <= 3_000_000
    voices = []
    for split in ("train", "valid", "test"):
        rows = list(csv.DictReader((folder / f"{split}.csv").read_text().splitlines()))
        short = [row for row in rows if float(row["duration"]) < 0.6]
        assert 0.3 < len(short) / len(rows) < 0.7
        voices += {row["spk_id"] for row in rows}
    assert len(voices) == len(set(voices)) > 50

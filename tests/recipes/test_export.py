import re
import shutil

import pytest
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR

import robust_sb
from robust_sb import cli
from robust_sb.corpus.audio import load_audio
from robust_sb.dataio.batch import batch_pad_right
from robust_sb.ragged.tensor import plain
from tests.recipes.support import RATE, RECIPE, ROOT, arguments, run, with_stock_classes


@pytest.mark.parametrize(
    ("yaml", "interface"),
    [("demo.yaml", EncoderASR), ("branchformer_large.yaml", EncoderDecoderASR)],
)
def test_the_folder_transcribes_as_the_recipe_did(corpus, output, tmp_path, yaml, interface):
    results = run(corpus, output, yaml, number_of_epochs=1).results
    expected = {name: hypothesis for name, (_, hypothesis) in results.items()}
    assert len(set(expected.values())) > 1
    folder = shutil.move(output / "pretrained", tmp_path / "moved")
    shutil.rmtree(output)
    assert str(tmp_path) not in (folder / "hyperparams.yaml").read_text()

    asr = interface.from_hparams(str(folder))
    assert {name: asr.transcribe_file(str(corpus / f"{name}.wav")) for name in expected} == expected

    batch = batch_pad_right([load_audio(corpus / f"{name}.wav", RATE) for name in expected])
    assert asr.transcribe_batch(*batch)[0] == list(expected.values())

    with_stock_classes(folder / "hyperparams.yaml", folder / "stock.yaml")
    stock = interface.from_hparams(str(folder), "stock.yaml")
    assert all("robust_sb" not in type(layer).__module__ for layer in stock.modules())
    assert stock.transcribe_file(str(corpus / "test0.wav")) == expected["test0"]


def test_the_manual_s_three_lines_transcribe_a_file(corpus, tmp_path, capsys):
    brain = run(corpus, tmp_path / "results" / "demo" / "1", number_of_epochs=1)
    example = tmp_path / "recipes" / "ASR" / "demo_corpus" / "example.wav"
    assert (RECIPE / "demo_corpus" / example.name).exists()
    example.parent.mkdir(parents=True)
    shutil.copyfile(corpus / "test0.wav", example)
    page = (ROOT / "docs" / "training.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"test_export\.py -->\n```python\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.splitlines()[-1] == brain.results["test0"][1]


def gap_in_a_batch(asr, corpus):
    """The largest difference from a row alone, and whether the transcripts are those alone."""
    clips = [load_audio(path, RATE) for path in sorted(corpus.glob("t*.wav"))]
    together, texts = asr.encode_batch(*batch_pad_right(clips)), []
    gaps = []
    for row, clip in enumerate(clips):
        alone = asr.encode_batch(*batch_pad_right([clip]))
        gaps.append(float((plain(together)[row, : alone.size(1)] - plain(alone)[0]).abs().max()))
        texts += asr.transcribe_batch(*batch_pad_right([clip]))[0]
    return max(gaps), texts == asr.transcribe_batch(*batch_pad_right(clips))[0]


@pytest.mark.parametrize("flags", ["", "--fallback replicate --silence 0.5"])
@pytest.mark.parametrize("has_stock_classes", [False, True])
@pytest.mark.slow
def test_what_run_trained_is_tested_and_exported_alike_by_python(
    corpus, output, tmp_path, flags, has_stock_classes
):
    yaml = RECIPE / "hparams" / "demo.yaml"
    yaml = with_stock_classes(yaml, tmp_path / "stock.yaml") if has_stock_classes else yaml
    words = arguments(corpus, output, yaml, number_of_epochs=1, preflight=False)
    assert cli.main(["run", *flags.split(), str(RECIPE / "train.py"), *words]) == 0
    scores = (output / "wer_test.txt").read_bytes()
    shutil.rmtree(output / "pretrained")
    results = run(corpus, output, yaml, ["--test_only"]).results
    assert (output / "wer_test.txt").read_bytes() == scores
    for interface in EncoderASR, robust_sb.inference.ASR.EncoderASR:
        asr = interface.from_hparams(str(output / "pretrained"))
        assert gap_in_a_batch(asr, corpus) == (pytest.approx(0, abs=1e-4), True)
        for name, (_, hypothesis) in results.items():
            assert asr.transcribe_file(str(corpus / f"{name}.wav")) == hypothesis


@pytest.mark.slow
@pytest.mark.parametrize("yaml", ["demo.yaml", "branchformer_large.yaml"])
def test_our_recipe_passes_every_audit_under_run(corpus, output, yaml):
    words = arguments(corpus, output, RECIPE / "hparams" / yaml, number_of_epochs=1)
    assert cli.main(["run", "--strict", str(RECIPE / "train.py"), *words]) == 0
    text = (output / "log.txt").read_text(encoding="utf-8")
    assert "row by row" not in text and "one utterance at a time" not in text


def test_an_override_is_remembered_and_a_later_one_wins(corpus, output, capsys):
    def settings(**overrides):
        model = run(corpus, output, flags=["--test_only"], **overrides).hparams.Transformer
        return model.length_aware, model.fallback

    run(corpus, output, number_of_epochs=1, length_aware=False, fallback="replicate")
    assert settings() == (False, "replicate")
    asr = robust_sb.inference.ASR.EncoderASR.from_hparams(str(output / "pretrained"))
    assert gap_in_a_batch(asr, corpus)[0] > 1e-2
    assert "Your flags" not in capsys.readouterr().err
    assert settings(length_aware=True) == (True, "replicate")
    assert "Your flags change it" in capsys.readouterr().err

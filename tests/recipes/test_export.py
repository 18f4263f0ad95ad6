import re
import shutil

import pytest
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR

import robust_sb
from robust_sb.corpus.audio import load_audio
from robust_sb.dataio.batch import batch_pad_right
from tests.recipes.support import RATE, RECIPE, ROOT, run, with_stock_classes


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
    robust_sb.convert(asr, length_aware=True)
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
    page = (ROOT / "docs" / "recipe.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"test_export\.py -->\n```python\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.splitlines()[-1] == brain.results["test0"][1]

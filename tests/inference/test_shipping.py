"""docs/inference.md takes a run to an interface that transcribes as its test stage did."""

import re
import shutil
from pathlib import Path

from speechbrain.inference.ASR import EncoderASR

from robust_sb import cli
from tests.recipes.conftest import contained  # noqa: F401
from tests.recipes.support import RECIPE, ROOT, arguments, with_stock_classes, write_corpus


def blocks(test):
    page = (ROOT / "docs" / "inference.md").read_text(encoding="utf-8")
    return re.findall(rf"{test}\.py -->\n```\w+\n(.*?)```", page, re.DOTALL)


def test_the_page_ships_a_run_of_stock_classes_with_its_policy(tmp_path):
    yaml = with_stock_classes(RECIPE / "hparams" / "demo.yaml", tmp_path / "stock.yaml")
    corpus, flags = write_corpus(Path("audio")), ["--fallback", "replicate", "--silence", "0.3"]
    words = arguments(corpus, "results", yaml, number_of_epochs=1, preflight=False)
    assert cli.main(["run", *flags, str(RECIPE / "train.py"), *words]) == 0

    copying, section, loading = blocks("test_shipping")
    shutil.copy("results/pretrained/tokenizer.ckpt", "results/save/units.model")
    namespace = {}
    exec(copying, namespace)
    Path("pretrained/normalize.ckpt").rename("pretrained/normalizer.ckpt")
    layers = Path("results/pretrained/hyperparams.yaml").read_text().partition("# For ")[0]
    assert "robust_sb" not in layers
    search = "test_beam_search: {blank_index: 0, beam_size: 1}\n"
    Path("pretrained/hyperparams.yaml").write_text(layers + search + section)
    exec(loading, namespace)

    ours, exported = namespace["asr"], EncoderASR.from_hparams("results/pretrained")
    assert len(set(namespace["texts"])) > 1
    clip = ours.load_audio("audio/test2.wav")[
        None
    ]  # Short enough for the silence and the fallback.
    lengths = clip.new_ones(1)
    assert ours.encode_batch(clip, lengths).allclose(
        exported.encode_batch(clip, lengths), atol=1e-5
    )

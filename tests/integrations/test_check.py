import json
import shutil

import numpy
import pytest
import soundfile

from robust_sb.check.hparams import Hparams
from robust_sb.cli import main
from tests.integrations import tiny

RECIPE = """\
sample_rate: 16000
token_type: char
hub: {source}
encoder_model: !new:speechbrain.{path}.{name}
    {argument}: !ref <hub>
    save_path: {folder}/cache
enc: !new:speechbrain.nnet.linear.Linear {{input_size: 8, n_neurons: 4}}
modules:
    encoder_model: !ref <encoder_model>
    enc: !ref <enc>
"""


@pytest.fixture
def check(tmp_path, capsys):
    """The report on clips of 399, 400 and 4,000 samples that say "abc"."""
    lines = ["ID,duration,wav,wrd"]
    for size in 399, 400, 4000:
        soundfile.write(tmp_path / f"{size}.wav", numpy.sin(numpy.arange(size)) / 2, 16000)
        lines.append(f"u{size},{size / 16000},{tmp_path}/{size}.wav,abc")
    (tmp_path / "data.csv").write_text("\n".join(lines))

    def check(name, source):
        argument = "hub" if "Weighted" in name else "source"
        (tmp_path / "recipe.yaml").write_text(
            RECIPE.format(
                source=source, path=tiny.PATH, name=name, argument=argument, folder=tmp_path
            )
        )
        main(["check", f"{tmp_path}/recipe.yaml", "--manifest", f"{tmp_path}/data.csv", "--json"])
        return json.loads(capsys.readouterr().out)

    return check


@pytest.mark.parametrize(
    ("name", "source"), [("wav2vec2.Wav2Vec2", "group"), ("weighted_ssl.WeightedSSLModel", "wavlm")]
)
def test_an_encoder_on_disk_is_measured_and_its_remedy_named(check, sources, name, source):
    report = check(name, sources[source])
    assert (report["min_samples"], report["min_samples_after_changes"]) == (400, 1)
    assert f"robust_sb.{tiny.PATH}.{name}" in json.dumps(report["yaml_changes"])
    found = {(finding["kind"], finding["id"]) for finding in report["findings"]}
    assert {("too_short", "u399"), ("ctc_infeasible", "u400")} <= found
    assert "u4000" not in dict(found).values()


@tiny.needs_whisper
def test_whisper_takes_one_sample(check, sources):
    assert check("whisper.Whisper", sources["whisper"])["min_samples"] == 1


def test_a_model_is_on_disk_if_its_cache_holds_it_and_is_never_downloaded(check, sources, tmp_path):
    assert "would download" in json.dumps(check("wav2vec2.Wav2Vec2", "some/model")["findings"])
    shutil.copytree(sources["group"], tmp_path / "cache/models--some--model/snapshots/1")
    assert Hparams(str(tmp_path / "recipe.yaml")).downloads("encoder_model") is None

"""`robust-sb run` converts the inference interfaces that a script builds."""

import json

import pytest
import torch
from speechbrain.inference.interfaces import Pretrained
from speechbrain.nnet.CNN import Conv1d

from robust_sb import cli
from robust_sb.swap.policy import Policy

YAML = """\
sample_rate: 100
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
    conv: !new:speechbrain.nnet.CNN.Conv1d {out_channels: 2, kernel_size: 9, input_shape: [1, 9]}
modules: {encoder: !ref <encoder>}
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables: {encoder: !ref <encoder>}
"""
CUSTOM = """\
from speechbrain.inference.interfaces import Pretrained

class CustomInterface(Pretrained):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def encode_batch(self, wavs, wav_lens=None):
        y = self.mods.encoder(wavs)
        return y - y.sum(1, keepdim=True) / y.size(1) / 2
"""
SCRIPT = """\
import json, sys, torch
from speechbrain.inference.encoders import WaveformEncoder
from speechbrain.inference.interfaces import foreign_class

options = {"savedir": "links", "run_opts": {"device": "cpu"}}
load = WaveformEncoder.from_hparams if sys.argv[1] == "stock" else foreign_class
model, x = load("model", **options), torch.randn(2, 20)
x[1, 3:] = 0
alone = model.encode_batch(x[1:, :3], torch.ones(1))
together = model.encode_batch(x, torch.tensor([1.0, 0.15]))[1:, : alone.size(1)]
json.dump([float((together - alone).abs().max()), alone.size(1)], open("gap.json", "w"))
sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "model").mkdir()
    (model / "hyperparams.yaml").write_text(YAML)
    (model / "custom.py").write_text(CUSTOM)
    weights = Conv1d(2, 9, input_shape=[1, 9]).state_dict()
    torch.save({f"conv.{key}": value for key, value in weights.items()}, model / "encoder.ckpt")
    (tmp_path / "serve.py").write_text(SCRIPT)

    def run(kind, *flags, status="0"):
        assert cli.main(["run", *flags, "serve.py", kind, status]) == 0
        return json.loads((tmp_path / "gap.json").read_text())

    return run


@pytest.mark.parametrize("kind", ["stock", "custom"])
def test_its_batches_are_exact_and_its_exit_status_stays(serve, kind, capsys):
    before = dict(vars(Pretrained))
    assert serve(kind) == [pytest.approx(0, abs=1e-5), 3]
    said = capsys.readouterr().err
    assert "length-aware, fallback zeros" in said and "without building" not in said
    assert dict(vars(Pretrained)) == before
    with pytest.raises(SystemExit, match="3"):
        serve(kind, status="3")


def test_the_record_beside_the_weights_holds_unless_a_flag_differs(serve, tmp_path):
    Policy("replicate", True, 0.06).record(tmp_path / "model")
    assert serve("stock") == [pytest.approx(0, abs=1e-5), 6]
    gap, frames = serve("stock", "--no-length-aware", "--silence", "0")
    assert gap > 1e-3 and frames == 3

"""An exported folder gives what the run's own test stage wrote, or there is no folder."""

import importlib.util
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import soundfile
import speechbrain.inference
import torch
from speechbrain.utils.data_utils import batch_pad_right

import robust_sb
from robust_sb import cli
from robust_sb.shipping.parts import Call
from tests.integrations import tiny
from tests.integrations.tiny import transformers

RECIPE = Path(__file__).parent / "recipe"
RATE = 8000
WORDS = ["recipe/train.py", "recipe/hparams.yaml", "--data_folder=data", "--output_folder=out"]


@pytest.fixture(autouse=True)
def recipe(monkeypatch):
    """A copy of the recipe and a corpus of chirps, in the working directory."""
    shutil.copytree(RECIPE, "recipe")
    Path("data").mkdir()
    monkeypatch.setattr(sys, "path", list(sys.path))
    for split, count in {"train": 4, "valid": 5, "test": 6}.items():
        rows = {}
        for i in range(count):
            time = torch.arange(2400 + 730 * i + 100 * count) / RATE
            wav = torch.sin(time * (1500 + 7000 * (i % 3) + 9000 * time)) * torch.rand(len(time))
            soundfile.write(file := f"data/{split}{i}.wav", wav.numpy() / 2, RATE)
            rows[f"{split}{i}"] = {"wav": file, "name": "abc"[i % 3]}
        Path(f"data/{split}.json").write_text(json.dumps(rows))
    yield
    for name in [name for name in sys.modules if name.startswith(("custom_model", "pooling"))]:
        del sys.modules[name]


def edit(name, *replacements):
    text = Path("recipe", name).read_text(encoding="utf-8")
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path("recipe", name).write_text(text, encoding="utf-8")


def train(*arguments, flags=(), device="cpu"):
    """Returns the arguments, and what the test stage found for each file."""
    words = [*WORDS, f"--device={device}", *arguments]
    if flags is None:
        with mock.patch.multiple(sys, argv=words, path=["recipe", *sys.path]):
            runpy.run_path(words[0], run_name="__main__")
    else:
        assert cli.main(["run", *flags, *words]) == 0
    results = json.loads(Path("out/test.json").read_bytes())
    return words, {f"data/{name}.wav": result for name, result in results.items()}


def files_of_the_run():
    """The run's logger is still open in this process."""
    files = (path for path in Path("out").rglob("*") if path.is_file() and path.name != "log.txt")
    return {path: path.read_bytes() for path in files}


def export(words, *flags):
    return cli.main(["export", "--to", "model", *flags, *words])


def load(interface, device="cpu"):
    """With SpeechBrain's own class, from a folder that has moved and outlived all else."""
    shutil.rmtree("out"), shutil.rmtree("recipe"), shutil.move("model", "moved")
    kind = getattr(speechbrain.inference, interface)
    return kind.from_hparams("moved", savedir="links", run_opts={"device": str(device)})


def assert_transcribes(asr, expected):
    assert len(set(expected.values())) > 2
    assert {file: asr.transcribe_file(file) for file in expected} == expected
    batch = batch_pad_right([asr.load_audio(file) for file in expected])
    assert asr.transcribe_batch(*batch)[0] == list(expected.values())
    found = robust_sb.transcribe("moved", list(expected), device=asr.device)
    assert {each.path: each.text for each in found} == {f: t.strip() for f, t in expected.items()}


@pytest.mark.parametrize(
    ("task", "interface"),
    [
        ("ctc", "EncoderASR"),
        ("beam", "EncoderASR"),
        ("attention", "EncoderDecoderASR"),
        ("transducer", "EncoderDecoderASR"),
    ],
)
def test_a_recogniser_gives_the_test_stage_s_texts(task, interface, capsys):
    words, expected = train(f"--task={task}")
    (printed,) = re.findall(r"robust-sb (export .*)", capsys.readouterr().err)
    assert shlex.split(printed) == ["export", "--to", "pretrained", *words]
    before = files_of_the_run()
    assert export(words) == 0
    assert f"{interface}.from_hparams('model')" in capsys.readouterr().out
    assert files_of_the_run() == before
    text = Path("model/hyperparams.yaml").read_text()
    assert ("RNNLM" in text) == (task == "attention")
    assert not re.search(r"\bout\b|/tmp|Adam|custom_model", text)
    assert_transcribes(load(interface), expected)


def test_a_folder_from_a_gpu_runs_there_and_on_a_cpu(device):
    if device.type != "cuda":
        pytest.skip("It needs a real GPU.")
    words, expected = train("--task=attention", device="cuda:0")
    assert export(words) == 0
    assert_transcribes(load("EncoderDecoderASR", "cuda:0"), expected)
    found = robust_sb.transcribe("moved", list(expected), device="cpu")
    assert {each.path: each.text for each in found} == {f: t.strip() for f, t in expected.items()}


def test_a_layer_built_among_the_modules_and_glue_of_many_kinds_are_kept():
    built = "!new:speechbrain.nnet.linear.Linear {input_size: 8, n_neurons: 5}"
    edit("hparams.yaml", "head: !ref <head>", f"head: {built}")
    edit(
        "hparams.yaml",
        "    recoverables:\n",
        "    recoverables:\n        head: !ref <modules[head]>\n",
    )
    edit("train.py", "m.head(x)", "m.head((2 * x.mT[:, :, ::2].mT).clamp(min=-0.5))")
    words, expected = train()
    assert export(words) == 0
    assert_transcribes(load("EncoderASR"), expected)


def test_a_normaliser_outside_the_brain_s_modules_keeps_its_statistics():
    edit("hparams.yaml", "modules:\n    normalize: !ref <normalize>", "modules:")
    edit("train.py", "m.normalize(", "h.normalize(")
    words, expected = train()
    assert export(words) == 0
    assert_transcribes(load("EncoderASR"), expected)


def test_phones_stay_apart_and_the_policy_is_kept():
    flags = ["--silence", "0.3", "--fallback", "replicate"]
    words, expected = train("--labels=[sil, a, b, c, ah]", "--separator=' '", flags=flags)
    assert export(words) == 0
    assert_transcribes(load("EncoderASR"), expected)
    assert json.loads(Path("moved/POLICY.json").read_bytes())["silence"] == 0.3


@pytest.mark.slow
def test_a_pretrained_encoder_is_brought_into_the_folder():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    sizes |= {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 1, "num_hidden_layers": 1}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(
        "recipe/base", **tiny.FORMAT
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("recipe/base")
    is_new = importlib.util.find_spec("speechbrain.integrations")
    home = "integrations.huggingface" if is_new else tiny.OLD_PATH
    wrapper = (
        f"!new:speechbrain.{home}.wav2vec2.Wav2Vec2\n    source: recipe/base\n    freeze: True"
    )
    edit(
        "hparams.yaml", "wav2vec2: null", f"wav2vec2: {wrapper}\n    save_path: !ref <save_folder>"
    )
    words, expected = train("--task=wav2vec2")
    assert export(words) == 0
    assert not Path("model/wav2vec2.ckpt").exists()  # Its weights are there once.
    assert_transcribes(load("EncoderASR"), expected)


def test_a_classifier_gives_its_labels_and_embeddings():
    words, expected = train("--task=classifier", "--number_of_epochs=2")
    assert export(words) == 0 and len(set(expected.values())) > 1
    model = load("EncoderClassifier")
    assert {file: model.classify_file(file)[3][0] for file in expected} == expected
    clips = [model.load_audio(file) for file in expected]
    assert model.classify_batch(*batch_pad_right(clips))[3] == list(expected.values())
    alone = torch.cat([model.encode_batch(clip) for clip in clips])
    assert alone.shape == (6, 8)
    assert model.encode_batch(*batch_pad_right(clips)).allclose(alone, atol=1e-4)


@pytest.mark.slow
def test_a_new_process_finds_the_recipe_s_own_code_in_the_folder():
    Path("recipe/custom_model.py").symlink_to(
        shutil.move("recipe/custom_model.py", Path.cwd() / "data")
    )
    words, expected = train("--task=classifier")
    assert export(words) == 0
    shutil.rmtree("recipe")
    code = (
        "from speechbrain.inference.classifiers import EncoderClassifier as kind\n"
        "print(*kind.from_hparams('model').classify_file('data/test1.wav')[3])"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert output.stdout.decode().split()[-1] == expected["data/test1.wav"]


@pytest.mark.slow
def test_a_run_under_python_is_told_that_it_scores_worse_on_single_files(capsys):
    """Its classifier reads the share of padding, which tells the label in the recipe's batches."""
    edit("train.py", "m.embedder(x, ", "m.embedder(h.leak(x, lens), ")
    edit("hparams.yaml", "wav2vec2: null", "wav2vec2: null\nleak: !new:custom_model.Leak")
    leak = (
        "class Leak(torch.nn.Module):\n    def forward(self, x, lengths):\n"
        "        return x * 0 + torch.where(lengths < 1, 3.0, -3.0).view(-1, 1, 1)\n\n\n"
    )
    edit("custom_model.py", "class Embedder", f"{leak}class Embedder")
    for split in "train", "valid":
        rows = json.loads(Path(f"data/{split}.json").read_bytes())
        named = {k: row | {"name": "ab"[i < 3]} for i, (k, row) in enumerate(rows.items())}
        Path(f"data/{split}.json").write_text(json.dumps(named))
    words, _ = train("--task=classifier", "--Adam={lr: 0.2}", "--number_of_epochs=2", flags=None)
    assert export(words) == 0 and not Path("model/POLICY.json").exists()
    said = "error rate is 60.0% on single files and 0.0% in the recipe's batches"
    assert said in capsys.readouterr().err


def test_stock_classes_under_python_give_a_folder_that_needs_only_speechbrain(capsys):
    words, _ = train("--task=beam", flags=None)
    assert export(words) == 0
    assert "robust_sb" not in Path("model/hyperparams.yaml").read_text()


BUILT = "    brain = "
REFUSALS = {
    "gives add a Tensor besides": ("m.head(x)", "m.head(x + x.relu())"),
    "input of Conv1d comes neither": ("x.detach()", "torch.tensor(x.numpy() * 2)"),
    "part after the encoder": ("[t.split() ", "[t.upper().split() "),
    "part at Fbank": (BUILT, f"    hparams['compute_features'].compute_fbanks.top_db = 9\n{BUILT}"),
    "part at abs": ("x.detach()", "x.abs() if x.size(1) < 30 else x"),
    "data pipeline does more": ("read_audio(wav)", "read_audio(wav) / 3"),
    "Only recognisers and classifiers": (
        "sb.decoders.ctc_greedy_decode(",
        "[[1]] * len(x) or print(",
    ),
    "checkpoints hold no weights of Conv1d": (BUILT, f"    del hparams['model'][0]\n{BUILT}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", REFUSALS)
def test_what_no_folder_can_hold_is_refused_and_leaves_nothing(reason, capsys):
    edit("train.py", *REFUSALS[reason])
    words, _ = train("--number_of_epochs=1", flags=None)
    before = set(Path().iterdir())
    assert export(words) == 2
    assert reason in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_a_folder_is_replaced_only_when_asked_and_a_run_never(capsys):
    words, _ = train("--number_of_epochs=1", flags=None)
    Path("model").mkdir()
    for name in "notes.txt", "model.ckpt", "POLICY.json":
        Path("model", name).write_text("mine")
    assert export(words) == 2 and "add --overwrite" in capsys.readouterr().err
    assert cli.main(["export", "--to", "out", "--overwrite", *words]) == 2
    assert Path("model/model.ckpt").read_bytes() == b"mine"
    assert export(words, "--overwrite") == 0
    assert Path("model/model.ckpt").read_bytes() != b"mine"
    assert Path("model/notes.txt").exists() and not Path("model/POLICY.json").exists()


@pytest.mark.slow
def test_transcribe_gives_a_run_the_command_that_exports_it(capsys, monkeypatch):
    _, expected = train("--task=attention")
    capsys.readouterr()
    commands = set()
    for folder in "out", "out/save", next(Path("out/save").glob("CKPT*")):
        assert cli.main(["transcribe", str(folder), "data/test0.wav"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        commands.add(line.partition("run: robust-sb ")[2])
    (command,) = commands
    shutil.copytree("recipe", ".", dirs_exist_ok=True)
    before = files_of_the_run()
    assert cli.main([*shlex.split(command), "--device=cpu"]) == 0
    shutil.move("out/pretrained", "model")
    assert files_of_the_run() == before
    assert_transcribes(load("EncoderDecoderASR"), expected)


def test_a_call_fills_in_its_input_rows_and_lengths():
    x, lengths = torch.rand(2, 6), torch.tensor([1, 0.5])
    assert Call(torch.reshape, ["INPUT", (-1,)])(x).shape == (12,)
    assert Call(torch.Tensor.view, ["INPUT", "ROWS", -1, 2])(x).shape == (2, 3, 2)
    assert Call(lambda y: {"k": y}, ["LENGTHS"], output=["k"])(x, lengths) is lengths

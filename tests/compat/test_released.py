"""What was written against an earlier release, or stored by one, still works."""

import importlib
import io
import json
import pickle
import pkgutil
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import speechbrain as sb
import torch
from speechbrain.inference.ASR import EncoderASR

import robust_sb
from robust_sb import cli
from robust_sb.core.frames import Frames
from robust_sb.swap.defaults import OFF, ON, choice_of
from robust_sb.utils.checkpoints import CheckpointError
from tests.recipes.conftest import contained  # noqa: F401
from tests.recipes.support import RECIPE, arguments, clips, log, scored_ids, spoilt, write_corpus

RELEASED = Path(__file__).parent / "released"
LATEST = "5100f57"
INDEX = json.loads((RELEASED / LATEST / "index.json").read_bytes())
MODELS = ["container", "ECAPA", "CRDNN", "searcher"]

since_the_second = pytest.mark.parametrize("release", ["dd15f82", LATEST])
same_speechbrain = pytest.mark.skipif(
    sb.__version__.split(".")[:2] != INDEX["speechbrain"].split(".")[:2],
    reason=f"stored under SpeechBrain {INDEX['speechbrain']}, whose objects other versions lack",
)


@pytest.fixture(params=["55eb854", "dd15f82", LATEST])
def release(request):
    return request.param


def unpacked(release, name, folder):
    shutil.unpack_archive(RELEASED / release / f"{name}.tar.xz", folder)
    return folder


@pytest.fixture
def recipe(request, tmp_path, monkeypatch):
    """Runs the latest release's recipe or today's, which share their modules' names."""
    is_released = getattr(request, "param", "released") == "released"
    folder = unpacked(LATEST, "recipe", tmp_path / "recipe") if is_released else RECIPE
    names = [file.stem for file in folder.glob("*.py")]
    hidden = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    monkeypatch.syspath_prepend(folder)
    train = importlib.import_module("train")
    assert Path(train.__file__).parent == folder

    def fit_batch(self, batch):
        run.trained.append(batch.id)
        return sb.Brain.fit_batch(self, batch)

    def run(data, results, yaml="demo.yaml", **settings):
        return train.main(arguments(data, results, folder / "hparams" / yaml, **settings))

    run.trained, train.ASR.fit_batch = [], fit_batch
    yield run
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(hidden)


def test_every_name_in_the_released_docs_and_recipe_imports():
    assert len(INDEX["names"]) > 100
    missing = []
    for name in INDEX["names"]:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            if "integrations" not in name or hasattr(sb, "integrations"):
                missing.append(name)
    assert missing == []


@pytest.mark.parametrize("yaml", ["demo.yaml", "branchformer_large.yaml"])
def test_the_released_recipe_trains_tests_and_exports(recipe, tmp_path, yaml):
    data, results = write_corpus(tmp_path / "corpus"), tmp_path / "output"
    recipe(data, results, yaml, number_of_epochs=1)
    assert len(scored_ids(results)) == 5
    weights = torch.load(results / "pretrained" / "model.ckpt")
    assert recipe.trained and all(tensor.isfinite().all() for tensor in weights.values())


def test_the_released_recipe_survives_bad_audio_and_keeps_earlier_work(recipe, tmp_path):
    splits = {s: clips(s, 0.7, 0.8) | {f"{s}_bad": spoilt(0.75)} for s in ("train", "test")}
    data, results = write_corpus(tmp_path / "corpus", **splits), tmp_path / "output"
    settings = {"number_of_epochs": 1, "preflight": False}
    brain = recipe(data, results, **settings)
    assert scored_ids(results) == ["test0", "test1"] and "leaving out 'train_bad'" in log(results)
    assert brain.hparams.normalize.glob_mean.isfinite().all()

    recipe.trained.clear()
    for name, reason in [("optimizer", "--test_only"), ("model", "holds earlier work")]:
        for file in results.glob(f"save/*/{name}.ckpt"):
            file.unlink()
        with pytest.raises(CheckpointError, match=reason):
            recipe(data, results, **settings)
    assert recipe.trained == []


@same_speechbrain
@pytest.mark.parametrize("recipe", ["released", "today"], indirect=True)
def test_a_run_that_the_release_began_ends_as_it_would_have(recipe, release, tmp_path):
    results = unpacked(release, "run", tmp_path / "output")
    expected = torch.load(results / "expected.pt")
    at_stop = torch.load(max(results.glob("save/CKPT*")) / "model.ckpt")
    brain = recipe(write_corpus(tmp_path / "corpus"), results, **expected["settings"])
    assert recipe.trained == expected["remaining"]
    assert "Skipping" not in log(results) and len(scored_ids(results)) == 5

    final = torch.load(brain.checkpointer.find_checkpoint().paramfiles["model"])
    trained = [name for name, _ in brain.hparams.model.named_parameters()]

    def distance(weights):
        # The median, since Adam turns the rounding noise of a zero gradient into whole steps.
        gaps = [(weights[name] - expected["weights"][name]).flatten() for name in trained]
        return torch.cat(gaps).abs().median()

    assert distance(final) < distance(at_stop) / 100


@same_speechbrain
def test_a_released_pretrained_folder_gives_its_outputs(release, tmp_path):
    folder = unpacked(release, "run", tmp_path / "run")
    expected = torch.load(folder / "expected.pt")
    wavs, lengths = expected["wavs"], expected["lengths"]
    asr = EncoderASR.from_hparams(str(folder / "pretrained"))
    assert_close(asr.encode_batch(wavs[:1], lengths[:1]), expected["alone"])
    robust_sb.convert(asr, length_aware=True)
    shares = asr.mods.encoder.forward_with_lengths(wavs, lengths)[1]
    assert_close(asr.encode_batch(wavs, lengths), expected["batch"], shares)
    assert asr.transcribe_batch(wavs, lengths)[0] == expected["texts"]


def assert_close(actual, expected, lengths=None):
    if lengths is not None:  # What lies past a row's end is unspecified.
        own = Frames.of(expected, lengths).mask(expected)
        actual, expected = actual[own], expected[own]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@same_speechbrain
@pytest.mark.parametrize("name", [name + kind for name in MODELS for kind in ("", "-length-aware")])
def test_a_pickled_model_gives_its_outputs(release, tmp_path, name):
    stored = torch.load(unpacked(release, "models", tmp_path) / f"{name}.pt", weights_only=False)
    for call, expected in zip(stored["calls"], stored["outputs"], strict=True):
        with torch.no_grad():
            model, shares = stored["model"], None
            if name == "container-length-aware" and len(call) == 2:
                shares = model.forward_with_lengths(*call)[1]
            assert_close(model(*(part.clone() for part in call)), expected, shares)


@same_speechbrain
@pytest.mark.parametrize(("name", "choice"), [("ECAPA", OFF), ("ECAPA-length-aware", ON)])
def test_a_pickled_model_keeps_its_arithmetic_when_converted_again(release, tmp_path, name, choice):
    stored = torch.load(unpacked(release, "models", tmp_path) / f"{name}.pt", weights_only=False)
    model = robust_sb.convert(stored["model"])
    assert choice_of(model) == choice
    with torch.no_grad():
        for call, expected in zip(stored["calls"], stored["outputs"], strict=True):
            assert_close(model(*call), expected)


@same_speechbrain
def test_a_pickle_that_names_the_first_module_of_silence_gives_its_output(tmp_path):
    file = unpacked("55eb854", "silence", tmp_path) / "silence.pt"
    assert b"robust_sb.silence" in file.read_bytes()
    stored = torch.load(file, weights_only=False)
    output, shares = stored["model"].forward_with_lengths(stored["x"], stored["lengths"])
    assert_close(shares, stored["shares"])
    assert_close(output, stored["output"], shares)


@pytest.mark.parametrize(
    "path",
    [
        "utils.verifying.VerifyingCheckpointer",
        "utils.seal.Verdict",
        "swap.generating.generate",
        "swap.pretrained.call_pretrained",
    ],
)
def test_what_pickled_brains_and_pretrained_models_name_is_found(path):
    module, _, name = path.rpartition(".")
    assert name.endswith(pickle.loads(f"crobust_sb.{module}\n{name}\n.".encode()).__name__)


@same_speechbrain
@since_the_second
def test_pickled_foreign_modules_and_a_pickled_brain_stay_exact(release, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    stored = torch.load(unpacked(release, "models", tmp_path) / "others.pt", weights_only=False)
    brain, lengths = stored["brain"], stored["lengths"]
    with torch.no_grad():
        output, shares = robust_sb.forward_with_lengths(stored["model"], stored["x"], lengths)
        assert_close(shares, stored["shares"])
        assert_close(output, stored["output"], shares)
        last = stored["recurrent"](robust_sb.carry(output, shares))[1]
        assert_close(last[:, 1:2], stored["recurrent"](output[1:2, :12])[1])
    batch = sb.dataio.batch.PaddedBatch(brain.hparams.rows)
    assert_close(brain.evaluate_batch(batch, sb.Stage.TEST), stored["loss"])


@same_speechbrain
@pytest.mark.parametrize(
    ("stop", "steps", "validations"),
    [("validation1", 8, 3), ("validation2", 4, 2), ("training", 6, 2)],
)
@since_the_second
def test_a_stopped_run_resumes_whole(release, tmp_path, monkeypatch, stop, steps, validations):
    folder, trained, validated = unpacked(release, "stops", tmp_path), [], set()
    fit_batch, evaluate_batch = sb.Brain.fit_batch, sb.Brain.evaluate_batch

    def evaluate(brain, batch, stage):
        if stage == sb.Stage.VALID:
            validated.add(len(trained))
            seen = brain.checkpointer.list_checkpoints()  # The recipe may average what it finds.
            assert not any("trained-epoch" in checkpoint.meta for checkpoint in seen)
        return evaluate_batch(brain, batch, stage)

    monkeypatch.setattr(sb.Brain, "evaluate_batch", evaluate)
    monkeypatch.setattr(sb.Brain, "fit_batch", lambda *args: trained.append(1) or fit_batch(*args))
    words = [str(folder / "recipe" / name) for name in ("train.py", "hparams.yaml")]
    words += ["--device=cpu", "--number_of_epochs=3", f"--output_folder={folder / stop}"]
    assert cli.main(["run", "--no-preflight", *words]) == 0
    assert (len(trained), len(validated)) == (steps, validations)
    assert_close(torch.load(folder / stop / "rank0.pt"), torch.load(folder / "weights.pt"))
    assert not any("trained-epoch" in f.read_text() for f in (folder / stop).rglob("CKPT.yaml"))

    with redirect_stdout(io.StringIO()) as printed:
        assert cli.main(["compare", "--json", "--sample=2", *words]) == 0
    now, then = json.loads(printed.getvalue()), json.loads((folder / "compare.json").read_bytes())
    assert now.keys() >= then.keys() and now["rows"][0].keys() >= then["rows"][0].keys()


@same_speechbrain
def test_transcribe_writes_the_lines_that_the_release_wrote(tmp_path, monkeypatch):
    model = unpacked(LATEST, "run", tmp_path / "run") / "pretrained"
    monkeypatch.chdir(unpacked(LATEST, "transcripts", tmp_path / "audio"))
    words = [str(model), "list.csv", "zwölf.wav", "broken.wav", "--device=cpu"]
    assert cli.main(["transcribe", *words, "--output=now.jsonl"]) == 1

    def records(name):  # An error's wording is no part of the format.
        lines = map(json.loads, Path(name).read_bytes().splitlines())
        return {line["path"]: line | {"error": "error" in line} for line in lines}

    assert records("now.jsonl") == records("texts.jsonl")

"""Write a release's fixtures with that release's library. README.md has the command."""

import importlib
import io
import json
import pkgutil
import re
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import soundfile
import speechbrain as sb
import torch
from speechbrain.decoders.scorer import ScorerBuilder
from speechbrain.inference.ASR import EncoderASR
from speechbrain.nnet.linear import Linear

import robust_sb
from robust_sb.decoders import S2STransformerBeamSearcher
from robust_sb.decoders.scorer import CTCScorer
from robust_sb.lobes.features import Fbank
from robust_sb.lobes.models.convolution import ConvolutionFrontEnd
from robust_sb.lobes.models.CRDNN import CRDNN
from robust_sb.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from robust_sb.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from robust_sb.nnet.containers import LengthsCapableSequential

HERE = Path(__file__).resolve().parent
RELEASE = Path(robust_sb.__file__).parents[1]
RECIPE = RELEASE / "recipes" / "ASR"
LENGTHS = torch.tensor([1.0, 0.6, 0.2])
SETTINGS = {"dropout": 0.0, "augment": False, "dynamic_batching": False, "lr": 0.003}
SETTINGS |= {"ckpt_interval_minutes": 0, "ckpt_interval_steps": 1, "preflight": False}


class Stop(Exception):
    pass


def transformer(decoder_layers, **options):
    sizes = {"d_model": 8, "nhead": 2, "d_ffn": 8, "csgu_linear_units": 8, "max_length": 50}
    return TransformerASR(
        tgt_vocab=7,
        input_size=8,
        num_encoder_layers=1,
        num_decoder_layers=decoder_layers,
        encoder_module="branchformer",
        attention_type="RelPosMHAXL",
        normalize_before=True,
        causal=False,
        **sizes | options,
    )


def models(**options):
    """Each model with a padded input for it."""
    front = {"num_blocks": 2, "num_layers_per_block": 1, "out_channels": (4, 4), "strides": (2, 2)}
    encoder = LengthsCapableSequential(
        features=Fbank(sample_rate=8000, n_fft=256, n_mels=8, **options),
        CNN=ConvolutionFrontEnd((8, 10, 8), residuals=(False, False), **front, **options),
        Transformer=EncoderWrapper(transformer(0, **options), **options),
    )
    yield "container", encoder, torch.randn(3, 2400) / 10
    sizes = {"attention_channels": 4, "se_channels": 4, "res2net_scale": 2, "lin_neurons": 4}
    yield (
        "ECAPA",
        ECAPA_TDNN(8, channels=[4, 4, 4, 4, 12], **sizes, **options),
        torch.randn(3, 20, 8),
    )
    sizes = {"cnn_channels": [4, 4], "rnn_layers": 1, "rnn_neurons": 4, "dnn_neurons": 4}
    yield "CRDNN", CRDNN(input_size=8, time_pooling=True, **sizes, **options), torch.randn(3, 20, 8)
    ctc = CTCScorer(ctc_fc=Linear(7, input_size=8), blank_index=0, eos_index=2)
    searcher = S2STransformerBeamSearcher(
        modules=[transformer(1, **options), Linear(7, input_size=8)],
        bos_index=1,
        eos_index=2,
        min_decode_ratio=0.0,
        max_decode_ratio=1.0,
        beam_size=2,
        scorer=ScorerBuilder(full_scorers=[ctc], weights={"ctc": 0.3}),
        **options,
    )
    yield "searcher", searcher, torch.randn(3, 10, 8)


def write_models(folder):
    for length_aware in (False, True):
        for name, model, x in models(length_aware=length_aware):
            for weight in model.parameters():  # Some start so small that they hide any mistake.
                torch.nn.init.normal_(weight, std=0.4)
            model.eval()
            if name == "searcher":
                calls = [(x[:1], LENGTHS[:1]), (x, LENGTHS)]
            else:
                calls = [(x[:1],), (x, LENGTHS)]
            with torch.no_grad():
                outputs = [model(*(part.clone() for part in call)) for call in calls]
            label = name + "-length-aware" * length_aware
            torch.save({"model": model, "calls": calls, "outputs": outputs}, folder / f"{label}.pt")


def write_run(folder, scratch):
    support = runpy.run_path(str(RELEASE / "tests" / "recipes" / "support.py"))
    run, corpus = support["run"], support["write_corpus"](scratch / "corpus")
    recipe, trained, stop_at = importlib.import_module("brain").ASR, [], None

    def fit_batch(self, batch):
        if (self.hparams.epoch_counter.current, self.step) == stop_at:
            raise Stop
        trained.append(batch.id)
        return sb.Brain.fit_batch(self, batch)

    recipe.fit_batch = fit_batch
    whole = run(corpus, scratch / "whole", **SETTINGS)
    final, remaining = whole.checkpointer.find_checkpoint().paramfiles["model"], trained[4:]
    stop_at = (2, 2)
    with suppress(Stop):
        run(corpus, scratch / "stopped", **SETTINGS)
    shutil.copytree(scratch / "stopped" / "save", folder / "save")
    stop_at = None
    run(corpus, scratch / "stopped", **SETTINGS)  # An export names the run that it is from.
    shutil.copytree(scratch / "stopped" / "pretrained", folder / "pretrained")

    asr, wavs = EncoderASR.from_hparams(str(scratch / "whole" / "pretrained")), torch.randn(3, 2400)
    expected = {"settings": SETTINGS, "remaining": remaining, "weights": torch.load(final)}
    expected |= {"wavs": wavs, "lengths": LENGTHS, "alone": asr.encode_batch(wavs[:1], LENGTHS[:1])}
    robust_sb.convert(asr, length_aware=True)
    expected["batch"] = asr.encode_batch(wavs, LENGTHS)
    expected["texts"] = asr.transcribe_batch(wavs, LENGTHS)[0]
    torch.save(expected, folder / "expected.pt")


def write_others(folder):
    """Pickles that hold what ``convert`` puts on modules of other classes, and on a Brain."""
    sys.path.append(str(HERE))
    nn, x = torch.nn, torch.randn(3, 20, 8)
    layers = sb.nnet.CNN.Conv1d(4, 5, in_channels=8), nn.GRU(4, 4, batch_first=True)
    norm = sb.nnet.normalization.GroupNorm(input_size=4, num_groups=2)
    model = nn.Sequential(robust_sb.PadWithSilence(6), layers[0], norm, nn.Linear(4, 4)).eval()
    stored = {"x": x, "lengths": LENGTHS, "model": robust_sb.convert(model, length_aware=True)}
    stored["recurrent"] = robust_sb.convert(layers[1], length_aware=True)
    rows = [
        {"sig": row[: round(20 * share)]} for row, share in zip(x, LENGTHS.tolist(), strict=True)
    ]
    brain = importlib.import_module("stored_brain").Pooling({"model": model}, None, {"rows": rows})
    stored["brain"] = robust_sb.convert(brain, length_aware=True)
    with torch.no_grad():
        stored["output"], stored["shares"] = robust_sb.forward_with_lengths(model, x, LENGTHS)
        stored["loss"] = brain.evaluate_batch(sb.dataio.batch.PaddedBatch(rows), sb.Stage.TEST)
    torch.save(stored, folder / "others.pt")


def write_silence(folder):
    """The first release has ``PadWithSilence`` in a module of its own."""
    layers = robust_sb.PadWithSilence(1200), Fbank(sample_rate=8000, n_fft=256, n_mels=8)
    model = LengthsCapableSequential(*layers, length_aware=True)
    x = torch.randn(3, 2400) / 10
    output, shares = model.forward_with_lengths(x, LENGTHS)
    stored = {"model": model, "x": x, "lengths": LENGTHS, "output": output, "shares": shares}
    torch.save(stored, folder / "silence.pt")


def write_stops(folder, scratch):
    """Folders that ``robust-sb run`` left, the weights of an unbroken run, and its comparison."""
    from robust_sb.cli import main

    recipe = shutil.copytree(RELEASE / "tests" / "cli" / "recipe", folder / "recipe")
    shutil.rmtree(recipe / "__pycache__", ignore_errors=True)
    text = (recipe / "train.py").read_text(encoding="utf-8")
    text = text.replace("wavs, lengths = self.hparams.augment(wavs, lengths)", "pass")
    text = text.replace("self.hparams.augment.replicate_multiple_labels(*", "(")
    own = "sb.dataio.dataloader.make_dataloader(train, batch_size=2), valid, False"
    if TARGET.name == "dd15f82":  # Later releases save such a loader's place only with the mixin.
        text = text.replace("train, valid, False", own)
    (recipe / "train.py").write_text(text, encoding="utf-8")
    text = (recipe / "hparams.yaml").read_text(encoding="utf-8")
    text = text.replace("    strides: [2]\n", "    strides: [2]\n    dropout: 0\n")
    (recipe / "hparams.yaml").write_text(text, encoding="utf-8")
    update, stop_at = sb.Brain.update_average, None

    def update_average(self, *args):
        if (self.hparams.epoch_counter.current, self.modules.training, self.step) == stop_at:
            raise Stop
        return update(self, *args)

    def words(name):
        options = ["--device=cpu", "--number_of_epochs=3", f"--output_folder={scratch / name}"]
        return [str(recipe / "train.py"), str(recipe / "hparams.yaml"), *options]

    sb.Brain.update_average, sys.dont_write_bytecode = update_average, True
    stops = {"validation1": (1, False, 1), "validation2": (2, False, 1), "training": (2, True, 3)}
    for name, stop_at in stops.items():
        with suppress(Stop):
            main(["run", "--no-preflight", *words(name), f"--ckpt_interval_steps={+stop_at[1]}"])
        shutil.copytree(scratch / name / "save", folder / name / "save")
    stop_at = None
    main(["run", *words("unbroken")])
    shutil.copyfile(scratch / "unbroken" / "rank0.pt", folder / "weights.pt")
    with redirect_stdout(io.StringIO()) as printed:
        main(["compare", "--json", *words("unbroken")])
    report = printed.getvalue().replace(f"{scratch}/", "")
    (folder / "compare.json").write_text(report, encoding="utf-8")


def write_transcripts(folder, scratch):
    """What ``transcribe`` wrote for a manifest, a file and a broken file, with its inputs."""
    from robust_sb.cli import main

    shutil.unpack_archive(TARGET / "run.tar.xz", scratch / "exported")
    for name in ("one", "zwölf"):
        soundfile.write(folder / f"{name}.wav", torch.randn(2400).numpy() / 10, 8000)
    (folder / "broken.wav").write_bytes(b"RIFF")
    (folder / "list.csv").write_text("ID,duration,wav\nfirst,0.3,one.wav\n", encoding="utf-8")
    words = [str(scratch / "exported" / "pretrained"), "list.csv", "zwölf.wav", "broken.wav"]
    with chdir(folder):
        assert main(["transcribe", *words, "--device=cpu", "--output=texts.jsonl"]) == 1


def public_names():
    """The dotted names that the README, the docs and the recipe use."""
    files = [RELEASE / "README.md", *RELEASE.glob("docs/*.md"), *recipe_files()]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    names = set(re.findall(r"robust_sb(?:\.\w+)+", text))
    for module, listed in re.findall(r"from (robust_sb\S*) import ([\w, ]+)", text):
        names |= {f"{module}.{name.strip()}" for name in listed.split(",")}
    api = (RELEASE / "docs" / "api.md").read_text(encoding="utf-8").partition("| Method")[0]
    for first, second in re.findall(r"^\| (`.*?) \| (.*?) \|", api, re.MULTILINE):
        paths = [f"robust_sb.{path}" for path in re.findall(r"`([\w.]+)[^`]*`", first)]
        classes = re.findall(r"`(\w+)`", second) if second.startswith("`") else []
        names |= {*paths, *(f"{paths[0]}.{name}" for name in classes)}
    return sorted(filter(exists, names))


def exists(name):
    """Whether the release has this name. The patterns above also match a few that are none."""
    with suppress(ImportError, AttributeError):
        pkgutil.resolve_name(name)
        return True
    return False


def recipe_files():
    return sorted([*RECIPE.glob("*.py"), *RECIPE.glob("*/*.yaml")])


def pack(name, root, files):
    with tarfile.open(TARGET / name, "w:xz") as archive:
        for file in sorted(files):
            if file.is_file():
                for path in (RELEASE, sys.prefix, tempfile.gettempdir()):
                    assert f"{path}/".encode() not in file.read_bytes(), (file, path)
                entry = tarfile.TarInfo(file.relative_to(root).as_posix())
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    TARGET = HERE / sys.argv[1]
    TARGET.mkdir(exist_ok=True)
    is_first = TARGET.name == "55eb854"  # It has no `robust-sb run`.
    with tempfile.TemporaryDirectory() as temporary:
        later = [] if is_first or TARGET.name == "dd15f82" else ["transcripts"]
        for part in "models", "run", "silence" if is_first else "stops", *later:
            if (TARGET / f"{part}.tar.xz").exists():
                continue
            torch.manual_seed(0)
            (folder := Path(temporary, "stored", part)).mkdir(parents=True)
            if part == "models":
                write_models(folder)
                if not is_first:
                    write_others(folder)
            elif part == "silence":
                write_silence(folder)
            else:
                writers = {"run": write_run, "stops": write_stops, "transcripts": write_transcripts}
                writers[part](folder, Path(temporary))
            pack(f"{part}.tar.xz", folder, folder.rglob("*"))
    if later and not (TARGET / "index.json").exists():
        pack("recipe.tar.xz", RECIPE, recipe_files())
        index = {"speechbrain": sb.__version__, "torch": torch.__version__, "names": public_names()}
        (TARGET / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")

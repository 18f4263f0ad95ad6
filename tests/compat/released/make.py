"""Write the fixtures beside this file with the released library. README.md has the command."""

import importlib
import io
import json
import re
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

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
    shutil.copytree(scratch / "whole" / "pretrained", folder / "pretrained")

    asr, wavs = EncoderASR.from_hparams(str(scratch / "whole" / "pretrained")), torch.randn(3, 2400)
    expected = {"settings": SETTINGS, "remaining": remaining, "weights": torch.load(final)}
    expected |= {"wavs": wavs, "lengths": LENGTHS, "alone": asr.encode_batch(wavs[:1], LENGTHS[:1])}
    robust_sb.convert(asr, length_aware=True)
    expected["batch"] = asr.encode_batch(wavs, LENGTHS)
    expected["texts"] = asr.transcribe_batch(wavs, LENGTHS)[0]
    torch.save(expected, folder / "expected.pt")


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
    return sorted(names)


def recipe_files():
    return sorted([*RECIPE.glob("*.py"), *RECIPE.glob("*/*.yaml")])


def pack(name, root, files):
    with tarfile.open(HERE / name, "w:xz") as archive:
        for file in sorted(files):
            if file.is_file():
                for path in (RELEASE, sys.prefix, tempfile.gettempdir()):
                    assert f"{path}/".encode() not in file.read_bytes(), (file, path)
                entry = tarfile.TarInfo(file.relative_to(root).as_posix())
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / "models").mkdir()
        write_models(scratch / "models")
        write_run(scratch / "run", scratch)
        for part in ("models", "run"):
            pack(f"{part}.tar.xz", scratch / part, (scratch / part).rglob("*"))
    pack("recipe.tar.xz", RECIPE, recipe_files())
    index = {"speechbrain": sb.__version__, "torch": torch.__version__, "names": public_names()}
    (HERE / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")

"""Tiny corpora, and ways to run the recipe on them."""

import csv
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

ROOT = Path(__file__).resolve().parents[2]
RECIPE = ROOT / "recipes" / "ASR"
sys.path.insert(0, str(RECIPE))  # As `python train.py` does.

RATE = 8000
TINY = {
    "lr": 0.0001,  # Hypotheses then stay varied, where training would make them all empty.
    "n_mels": 8,
    "d_model": 8,
    "num_encoder_layers": 1,
    "csgu_linear_units": 8,
    "number_of_epochs": 2,
    "batch_size": 2,
    "eval_batch_size": 2,
    "num_workers": 0,
    "token_type": "char",
    "output_neurons": 10,
    "sample_rate": RATE,
}
TINY_JOINT = {
    "token_type": "bpe",
    "output_neurons": 14,
    "nhead": 2,
    "num_decoder_layers": 1,
    "d_ffn": 8,
    "valid_beam_size": 2,
    "test_beam_size": 2,
    "max_batch_length": 3,
    "grad_accumulation_factor": 1,
}
STEADY = {"dropout": 0.0, "augment": False, "ckpt_interval_minutes": 0, "ckpt_interval_steps": 1}


class Stop(Exception):
    pass


def noise(seconds, rate=RATE):
    count = round(seconds * rate)
    return np.random.default_rng(count).normal(0, 0.1, count) * np.hanning(count)


def clips(prefix, *durations):
    texts = ["go", "no go", "on"]
    return {f"{prefix}{i}": (noise(s), texts[i % len(texts)]) for i, s in enumerate(durations)}


def spoilt(seconds, value=np.nan):
    samples = noise(seconds)
    samples[100] = value
    return samples, "go"


def write_corpus(folder, **splits):
    """Each split maps IDs to (samples, text) or (samples, text, rate). Training clips are long."""
    defaults = {
        "train": clips("train", 0.7, 0.8, 0.9, 1.0, 0.75, 0.85),
        "valid": clips("valid", 0.2, 0.3, 0.7, 0.8),
        "test": clips("test", 0.9, 0.25, 0.1, 0.7, 0.4),
    }
    folder.mkdir(exist_ok=True)
    for split, items in (defaults | splits).items():
        rows = [["ID", "duration", "wav", "wrd"]]
        for name, item in items.items():
            samples, text, rate = (*item, RATE)[:3]
            subtype = "PCM_16" if (np.abs(samples) <= 1).all() else "FLOAT"
            soundfile.write(folder / f"{name}.wav", samples, rate, subtype)
            rows.append([name, len(samples) / rate, f"$data_root/{name}.wav", text])
        with open(folder / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return folder


def arguments(corpus, output, yaml="demo.yaml", flags=(), **overrides):
    """The recipe's command line for a tiny model."""
    settings = {"data_folder": corpus, "output_folder": output, "device": "cpu", **TINY}
    if "large" in Path(yaml).name:
        settings |= TINY_JOINT | {
            f"{s}_csv": corpus / f"{s}.csv" for s in ("train", "valid", "test")
        }
    options = [f"--{name}={value}" for name, value in (settings | overrides).items()]
    return [str(RECIPE / "hparams" / yaml), "--noprogressbar", *options, *flags]


def run(*args, **kwargs):
    import train

    inspect.modulesbyfile[train.__file__] = "train"  # After `robust-sb run` it says __main__.
    return train.main(arguments(*args, **kwargs))


def with_stock_classes(source, target):
    """Write a YAML with SpeechBrain's class paths, and without the options that those lack."""
    text = source.read_text(encoding="utf-8").replace("robust_sb.", "speechbrain.")
    ours = r" +(fallback|length_aware|max_share|min_step_limit):.*\n"
    target.write_text(re.sub(ours, "", text), encoding="utf-8")
    return target


def weights(output):
    return torch.load(output / "pretrained" / "model.ckpt")


def scored_ids(output):
    text = (output / "wer_test.txt").read_text(encoding="utf-8")
    return re.findall(r"^(\w+), %WER", text, re.MULTILINE)


def complaints(output):
    """The library's warnings, but for those that short clips and an untrained model deserve."""
    deserved = "SpeechBrain needs|at the step limit|Sampler: Dropped"
    lines = re.findall(r" - robust_sb\S* - (?:WARNING|ERROR) - (.*)", log(output))
    return [line for line in lines if not re.search(deserved, line)]


def log(output, name="log.txt"):
    return (output / name).read_text(encoding="utf-8")

"""Train SpeechBrain's speaker-ID template on FSDD under python and under run, and ship each model.

python -m benchmarks.speakers results/speakers TEMPLATE data/fsdd/recordings

TEMPLATE is templates/hyperparameter_optimization_speaker_id in SpeechBrain's repository. It has the
model of templates/speaker_id, whose script needs a GPU and exactly 28 speakers.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import soundfile
import torch
from speechbrain.processing.features import InputNormalization
from torch import Tensor

from benchmarks.tables import print_table
from robust_sb.inference.classifiers import EncoderClassifier

RATE = 8000
TAKES = {"test": range(5), "valid": range(5, 10), "train": range(10, 50)}
SMALL = (
    *("--number_of_epochs=8", "--n_classes=6", "--emb_dim=64", "--num_workers=0"),
    *(f"--sample_rate={RATE}", "--tdnn_channels=64", "--tdnn_channels_out=128"),
    *("--skip_prep=True", "--device=cpu", "--noprogressbar"),
)
STOCKS_NORM = "speechbrain.processing.features.InputNormalization"
RUN = ("-m", "robust_sb", "run")
# What starts the script, and what replaces each text of its YAML.
WAYS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "python": ((), {}),
    "run": (RUN, {}),
    "python, with zeros in the normalised padding": (
        (),
        {STOCKS_NORM: "benchmarks.speakers.Zeroing"},
    ),
    "run, with norm_type: global": (RUN, {"norm_type: sentence": "norm_type: global"}),
}


class Zeroing(InputNormalization):
    """Stock's leaves the utterance's mean spectrum, negated, in each frame of its padding."""

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        is_own = torch.arange(x.size(1)) < (lengths * x.size(1)).round().unsqueeze(1)
        return super().forward(x, lengths) * is_own.unsqueeze(2)


def write_data(folder: Path, recordings: Path) -> list[str]:
    """Manifests in random order, and hiss for the noise that the template downloads."""
    (folder / "noise").mkdir(parents=True, exist_ok=True)
    (folder / "noise" / "data.zip").touch()  # With this there, the template downloads nothing.
    hiss = torch.randn(10 * RATE, generator=torch.Generator().manual_seed(0)) / 10
    soundfile.write(folder / "noise" / "hiss.wav", hiss.numpy(), RATE)
    for split, takes in TAKES.items():
        files = [f for f in sorted(recordings.glob("*.wav")) if int(f.stem.split("_")[2]) in takes]
        random.Random(0).shuffle(files)
        rows = {f.stem: {"wav": str(f), "spk_id": f.stem.split("_")[1]} for f in files}
        (folder / f"{split}.json").write_text(json.dumps(rows))
    return [f"--data_folder={folder}", *(f"--{s}_annotation={folder / s}.json" for s in TAKES)]


def train_and_ship(folder: Path, template: Path, data: list[str], way: str, seed: int) -> Any:
    """The percent of test errors in the recipe's batches, and on single files."""
    (starter, edits), output = WAYS[way], folder / f"{list(WAYS).index(way)}-{seed}"
    text = (template / "train.yaml").read_text(encoding="utf-8")
    for old, new in edits.items():
        text = text.replace(old, new)
    (yaml := output.with_suffix(".yaml")).write_text(text, encoding="utf-8")
    recipe = [str(template / "train.py"), str(yaml), *SMALL, *data, f"--seed={seed}"]
    scores = output / "train_log.txt"

    def start(*command: str) -> None:
        with output.with_suffix(".log").open("a") as log:
            words = [sys.executable, *command, *recipe, f"--output_folder={output}"]
            subprocess.run(words, check=True, stdout=log, stderr=log)

    if not (scores.exists() and "test error" in scores.read_text()):
        start(*starter)
    if not (output / "model").exists():
        start("-m", "robust_sb", "export", f"--to={output / 'model'}")
    batched = re.findall(r"test error: (\S+)", scores.read_text())[-1]
    model = EncoderClassifier.from_hparams(str(output / "model"), run_opts={"device": "cpu"})
    rows = json.loads((folder / "test.json").read_bytes()).values()
    alone = mean(model.classify_file(row["wav"])[3] != [row["spk_id"]] for row in rows)
    return 100 * float(batched), 100 * alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    for name in "folder", "template", "recordings":
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    shared, rows = (args.folder, args.template, write_data(args.folder, args.recordings)), []
    with ThreadPoolExecutor(args.jobs) as pool:
        seeds = range(1, args.seeds + 1)
        runs = {way: [pool.submit(train_and_ship, *shared, way, s) for s in seeds] for way in WAYS}
        for way, futures in runs.items():
            columns = zip(*(future.result() for future in futures), strict=True)
            cells = (f"{mean(c):.1f} ({', '.join(f'{x:.1f}' for x in c)})" for c in columns)
            rows.append([way, *cells])
    print_table("Test errors, %: the mean, then each seed", ["", "in batches", "alone"], rows)


if __name__ == "__main__":
    main()

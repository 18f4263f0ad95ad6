"""Train the recipe length-aware and with stock's arithmetic, and score both on the test split.

python -m benchmarks.training results/an4 recipes/ASR/hparams/an4.yaml --data_folder data/an4

What follows the folder goes to train.py. Runs take one thread each, and finished ones are reused.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections import defaultdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import print_table
from robust_sb.running.compare.metrics import Comparison
from robust_sb.running.compare.trials import Utterances, run_trials
from robust_sb.running.trained import Trained, with_trained_brain

SCRIPT = Path(__file__).parents[1] / "recipes" / "ASR" / "train.py"
# Each way to train, and compare's policy for it. `zeros` is stock wherever stock runs.
POLICIES = {"stock": "zeros", "length-aware": "length_aware"}
RESAMPLES = 10_000


def train_and_score(folder: Path, way: str, seed: int, arguments: list[str]) -> dict[str, Any]:
    """One run's CPU time and, for each batching, each test utterance's errors. Once per process."""
    output = folder / f"{way}-{seed}"
    record = output / "scores.json"
    if not record.exists():
        if output.exists():
            raise FileExistsError(f"{output} was not finished, so has no time. Move it away.")
        own = [f"--seed={seed}", f"--output_folder={output}", f"--length_aware={way != 'stock'}"]
        command = [sys.executable, str(SCRIPT), *arguments, *own, "--noprogressbar"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)  # It keeps its own log.
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        decode = partial(_on_the_test_split, POLICIES[way])
        result = with_trained_brain(SCRIPT, [*arguments, *own], decode)
        batchings = {
            trial.batching: {
                "changed": result.changed(trial),
                "errors": [score[:2] for _, score in sorted(trial.scores.items())],
            }
            for trial in result.trials
        }
        seconds = usage.ru_utime + usage.ru_stime
        record.write_text(json.dumps({"seconds": seconds, "batchings": batchings}))
    return json.loads(record.read_bytes())


def _on_the_test_split(policy: str, run: Trained) -> Comparison:
    utterances = Utterances(run.brain.hparams.test_loader, None, None)
    return run_trials(run.brain, utterances, run.keys, None, only=policy)


def resampled(errors: np.ndarray, salt: int) -> np.ndarray:
    """WERs from ``[seeds, utterances, (edits, words)]``, with both drawn anew for each.

    Every call draws the same utterances, so differences are paired. ``salt`` varies the seeds.
    """
    seeds, size, _ = errors.shape
    runs = np.random.default_rng(salt).integers(seeds, size=(RESAMPLES, seeds))
    counts = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    edits, words = np.einsum("ru,rsuk->kr", counts, errors[runs])
    return 100 * edits / words


def with_interval(value: float, draws: np.ndarray) -> str:
    low, high = np.percentile(draws, [2.5, 97.5])
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def report(runs: dict[str, list[dict[str, Any]]]) -> None:
    rows, scores = [], defaultdict(list)
    for salt, (way, records) in enumerate(runs.items(), 1):
        minutes = np.mean([record["seconds"] for record in records]) / 60
        for batching in records[0]["batchings"]:
            trials = [record["batchings"][batching] for record in records]
            errors = np.array([trial["errors"] for trial in trials])
            each, draws = 100 * np.divide(*errors.sum(1).T), resampled(errors, salt)
            scores[way].append((each.mean(), draws))
            changed = sum(trial["changed"] for trial in trials)
            wers = with_interval(each.mean(), draws), ", ".join(f"{wer:.2f}" for wer in each)
            rows.append([f"{way}, {batching}", *wers, changed, f"{minutes:.1f}"])
    header = ["", "WER (95% interval)", "each seed", "changed", "CPU minutes"]
    print_table("Test split", header, rows)
    stock = min(scores["stock"], key=lambda score: score[0])
    ours = max(scores["length-aware"], key=lambda score: score[0])
    gap = with_interval(ours[0] - stock[0], ours[1] - stock[1])
    print(f"\nLength-aware less stock in its best batching: {gap}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("folder", type=Path, help="where the runs go")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    plan = [(way, seed) for seed in range(1, args.seeds + 1) for way in POLICIES]
    with get_context("spawn").Pool(args.jobs, maxtasksperchild=1) as pool:
        jobs = [(args.folder, way, seed, args.arguments) for way, seed in plan]
        records = pool.starmap(train_and_score, jobs, chunksize=1)
    report({way: records[i :: len(POLICIES)] for i, way in enumerate(POLICIES)})


if __name__ == "__main__":
    main()

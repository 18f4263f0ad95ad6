"""How much FSDD transcripts depend on the batch, with stock padding, the fallback and lengths.

Trains fsdd.yaml twice for each seed, unless those runs are finished, and prints a Markdown table.
"""

import argparse
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from speechbrain.inference.ASR import EncoderASR
from speechbrain.utils.edit_distance import accumulatable_wer_stats
from torch import Tensor
from tqdm import tqdm

import robust_sb
from robust_sb.corpus.audio import load_audio
from robust_sb.corpus.manifest import load_dataset
from robust_sb.dataio.batch import batch_pad_right

RECIPE = Path(__file__).resolve().parents[1] / "recipes" / "ASR"
SAMPLE_RATE = 8000
COMPANION = -1  # The index of the 5 s waveform, which follows the test clips.

# Stock cannot train on FSDD either: now and then a shuffled batch is too short. The "padded" runs
# use the fallback for those batches, and stock's arithmetic for all others.
TRAINING = {
    "padded": ["--length_aware", "False", "--dynamic_batching", "False"],
    "aware": [],
}
# Each row's training, its arguments to convert, and the samples to which silence extends a clip.
ROWS: dict[str, tuple[str, dict[str, Any] | None, int]] = {
    "Stock padding": ("padded", None, 0),
    "Fallback alone": ("padded", {}, 0),
    "Converted, `length_aware=True`": ("padded", {"length_aware": True}, 0),
    "Converted, and `PadWithSilence` to 0.6 s": ("padded", {"length_aware": True}, 4800),
    "Trained length-aware": ("aware", {"length_aware": True}, 0),
}

Transcriber = Callable[[list[Tensor]], list[str]]


def train(folder: Path, arguments: list[str]) -> None:
    """Run the recipe unless it has finished. A run that was stopped resumes."""
    if not (folder / "pretrained" / "hyperparams.yaml").exists():
        command = [sys.executable, str(RECIPE / "train.py"), str(RECIPE / "hparams" / "fsdd.yaml")]
        command += ["--output_folder", str(folder), *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)


def load(folder: Path, options: dict[str, Any] | None, min_samples: int) -> Transcriber:
    """Load a run's weights into stock classes, then convert those if there are ``options``."""
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(folder / "pretrained", Path(scratch, "source"))
        yaml = source / "hyperparams.yaml"
        text = yaml.read_text(encoding="utf-8").replace("robust_sb.", "speechbrain.")
        yaml.write_text(re.sub(r" +(fallback|length_aware):.*\n", "", text), encoding="utf-8")
        asr = EncoderASR.from_hparams(str(source), savedir=scratch, run_opts={"device": "cpu"})
    if options is not None:
        robust_sb.convert(asr, **options)

    def transcribe(clips: list[Tensor]) -> list[str]:
        wavs, lengths = batch_pad_right(clips)
        if min_samples:
            wavs, lengths = robust_sb.PadWithSilence(min_samples).forward_with_lengths(
                wavs, lengths
            )
        return asr.transcribe_batch(wavs, lengths)[0]

    return transcribe


def make_batchings(sizes: list[int]) -> dict[str, list[list[int]]]:
    """The four ways to batch clips of these sizes, as lists of indices."""
    clips = range(len(sizes))
    by_size = sorted(clips, key=sizes.__getitem__)
    shuffled = random.Random(0).sample(clips, len(clips))
    return {
        "Alone": [[index] for index in clips],
        "Sorted, 32": [by_size[start : start + 32] for start in clips[::32]],
        "Shuffled, 32": [shuffled[start : start + 32] for start in clips[::32]],
        "Beside 5 s": [[index, COMPANION] for index in clips],
    }


def decode(transcribe: Transcriber, wavs: list[Tensor], batches: list[list[int]]) -> dict[int, str]:
    """Each clip's hypothesis. Clips whose batch is too short for stock's padding have none."""
    hypotheses: dict[int, str] = {}
    for batch in batches:
        try:
            hypotheses.update(zip(batch, transcribe([wavs[index] for index in batch]), strict=True))
        except RuntimeError as error:
            if "Padding size should be less" not in str(error):
                raise
    hypotheses.pop(COMPANION, None)
    return hypotheses


def describe(runs: list[dict[int, str]], references: list[str]) -> str:
    """One cell: the mean WER and each seed's, or the number of clips lost to crashes."""
    if lost := max(len(references) - len(run) for run in runs):
        return f"{lost} crash"
    words = [reference.split() for reference in references]
    rates = [
        accumulatable_wer_stats(words, [run[index].split() for index in sorted(run)])["WER"]
        for run in runs
    ]
    return f"{statistics.mean(rates):.2f} ({', '.join(f'{rate:.1f}' for rate in rates)})"


def count_changed(results: list[dict[int, str]]) -> int:
    """The number of clips that got more than one hypothesis."""
    clips = set().union(*results)
    return sum(len({result[clip] for result in results if clip in result}) > 1 for clip in clips)


def time_decoding(
    transcribe: Transcriber, wavs: list[Tensor], batchings: dict[str, list[list[int]]]
) -> str:
    """Median seconds for the test split, over five rounds in which the batchings take turns."""
    seconds: dict[str, list[float]] = {"Alone": [], "Sorted, 32": [], "Shuffled, 32": []}
    for _ in range(5):
        for name, times in seconds.items():
            start = time.perf_counter()
            decode(transcribe, wavs, batchings[name])
            times.append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return "; ".join(
        f"{name}: {median:.3f} s ({medians['Alone'] / median:.1f}x)"
        for name, median in medians.items()
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Any other option, such as --data_folder, goes to the recipe."
    parser.add_argument("--runs", type=Path, default=Path("results/batching"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args, overrides = parser.parse_known_args(argv)
    for seed in args.seeds:
        for kind, settings in TRAINING.items():
            train(args.runs / f"{kind}-{seed}", ["--seed", str(seed), *settings, *overrides])

    entries = load_dataset(args.runs / f"aware-{args.seeds[0]}" / "test.csv").data.values()
    references = [entry["wrd"] for entry in entries]
    wavs = [load_audio(entry["wav"], SAMPLE_RATE) for entry in entries]
    batchings = make_batchings([len(wav) for wav in wavs])
    wavs.append(torch.cat(wavs)[: 5 * SAMPLE_RATE])

    table = [f"| Model | {' | '.join(batchings)} | Hypotheses changed |"]
    table.append("|---" * (len(batchings) + 2) + "|")
    for name, (kind, options, min_samples) in tqdm(ROWS.items(), "Decoding"):
        results = []
        for seed in args.seeds:
            transcribe = load(args.runs / f"{kind}-{seed}", options, min_samples)
            results.append([decode(transcribe, wavs, batches) for batches in batchings.values()])
        cells = [describe(list(runs), references) for runs in zip(*results, strict=True)]
        changed = ", ".join(str(count_changed(result)) for result in results)
        table.append(f"| {name} | {' | '.join(cells)} | {changed} |")
    timing = time_decoding(transcribe, wavs, batchings)
    print(f"\nTest WER in % on {len(references)} clips: the mean, then seeds {args.seeds}.\n")
    print("\n".join(table))
    print(f"\nLength-aware decoding, {torch.get_num_threads()} thread(s). {timing}")


if __name__ == "__main__":
    main()

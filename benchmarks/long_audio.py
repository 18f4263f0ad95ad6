"""Memory on long input, and ``robust-sb transcribe`` on AN4's test set. Prints Markdown tables.

    python -m benchmarks.long_audio [--an4 an4 [--model results/an4/1/pretrained ...]]

Each figure for memory is from a new process. With --an4 it downloads facebook/wav2vec2-base-960h.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import soundfile
import torch
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.utils.edit_distance import count_ops as count_edits
from speechbrain.utils.edit_distance import op_table

import robust_sb
from benchmarks.tables import print_table
from robust_sb.corpus.audio import load_audio
from robust_sb.shipping.inputs import whole
from robust_sb.shipping.recognisers import load_recogniser

WAV2VEC2, RATE = "facebook/wav2vec2-base-960h", 16000
ENCODERS = [
    ("branchformer", "RelPosMHAXL"),
    ("conformer", "RelPosMHAXL"),
    ("conformer", "RoPEMHA"),
    ("conformer", "hypermixing"),
    ("transformer", "regularMHA"),
]


def peak() -> float:
    """The most megabytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_processes(function: Callable[..., Any], calls: list[Any]) -> list[Any]:
    """The results of ``calls``, which are tuples of arguments. Two run at a time."""
    with multiprocessing.get_context("spawn").Pool(min(2, len(calls)), maxtasksperchild=1) as pool:
        return pool.starmap(function, calls, chunksize=1)


@torch.no_grad()
def encode(module: str, attention: str, length_aware: bool) -> list[float]:
    """What 4,000 and 8,000 frames add to the peak, and the whole process's at 40,000."""
    torch.set_num_threads(1)
    options = {"encoder_module": module, "attention_type": attention, "normalize_before": True}
    model = TransformerASR(5, 256, 256, 4, 2, 0, 1024, causal=False, **options).eval()
    robust_sb.convert(model, length_aware=length_aware)

    def run(frames: int) -> float:
        model.encode(torch.randn(1, frames, 256), torch.tensor([0.99]))
        return peak()

    start = run(16)
    return [run(4000) - start, run(8000) - start, run(40_000)]


def memory() -> Iterator[list[object]]:
    cases = [(*encoder, length_aware) for encoder in ENCODERS for length_aware in (False, True)]
    for case, (short, double, longest) in zip(cases, in_new_processes(encode, cases), strict=True):
        sizes = f"{short:.0f}", f"{double:.0f}", f"{double / short:.1f}", f"{longest:.0f}"
        yield [", ".join(case[:2]), case[2], *sizes]


def edits(reference: str, text: str) -> int:
    counts = count_edits(op_table(reference.split(), text.split()))
    return sum(counts.values())


def separate_files(model: str, files: list[Path], references: list[str]) -> list[object]:
    """A loop over the files and ``transcribe``, each with the loading of the model."""
    start, recogniser = time.perf_counter(), load_recogniser(model, "cpu")
    with torch.no_grad():
        alone = [recogniser([whole(file, recogniser.sample_rate)])[0].strip() for file in files]
    middle = time.perf_counter()
    found = {
        result.path: result.text for result in robust_sb.transcribe(model, files, device="cpu")
    }
    end, texts = time.perf_counter(), [found[str(file)] or "" for file in files]
    errors = sum(map(edits, references, texts)) / sum(len(line.split()) for line in references)
    changed = sum(a != b for a, b in zip(alone, texts, strict=True))
    return [model, f"{errors:.1%}", changed, f"{middle - start:.1f}", f"{end - middle:.1f}"]


def one_recording(path: str) -> tuple[str, float, float]:
    start = time.perf_counter()
    (result,) = robust_sb.transcribe(WAV2VEC2, path, device="cpu")
    return result.text or "", time.perf_counter() - start, peak()


def joined(files: list[Path], references: list[str], seconds: float) -> list[object]:
    audio = torch.cat([load_audio(file, RATE) for file in files])
    repeats = max(round(seconds * RATE / len(audio)), 1)
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(path := f"{folder}/joined.wav", audio.repeat(repeats).numpy(), RATE)
        [(text, wall, megabytes)] = in_new_processes(one_recording, [(path,)])
    reference = " ".join(references * repeats)
    errors = edits(reference, text) / len(reference.split())
    return [
        f"{repeats * len(audio) / RATE:.0f}",
        f"{errors:.1%}",
        f"{wall:.0f}",
        f"{megabytes:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--an4", type=Path, help="AN4's folder, which holds etc/ and wav/")
    parser.add_argument("--model", nargs="*", default=[], help="more models to transcribe it with")
    parser.add_argument("--seconds", type=float, default=3600, help="of the joined recording")
    args = parser.parse_args()
    if args.an4 is None:
        head = ["", "length-aware", "4,000 frames", "8,000", "ratio", "process at 40,000"]
        print_table("Megabytes for 2 layers of width 256", head, memory())
        return
    names, lines = (
        (args.an4 / f"etc/an4_test.{kind}").read_text().splitlines()
        for kind in ("fileids", "transcription")
    )
    files = [args.an4 / f"wav/{name}.wav" for name in names]
    references = [line.split("(")[0].strip() for line in lines]
    rows = (separate_files(model, files, references) for model in (WAV2VEC2, *args.model))
    head = ["", "WER", "differ from alone", "seconds in a loop", "seconds in transcribe"]
    print_table("Separate files", head, rows)
    head = ["seconds of audio", "WER", "seconds", "megabytes"]
    print_table("Joined into one recording", head, [joined(files, references, args.seconds)])


if __name__ == "__main__":
    main()

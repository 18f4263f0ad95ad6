"""An encoder's memory on long input, each figure from a new process.

python -m benchmarks.long_audio
"""

import multiprocessing
import resource
from collections.abc import Callable, Iterator
from typing import Any

import torch
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR

import robust_sb
from benchmarks.tables import print_table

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


def main() -> None:
    head = ["", "length-aware", "4,000 frames", "8,000", "ratio", "process at 40,000"]
    print_table("Megabytes for 2 layers of width 256", head, memory())


if __name__ == "__main__":
    main()

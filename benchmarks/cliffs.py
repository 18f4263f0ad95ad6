"""What the default costs each family of models: a step's time and memory, over plain Python's.

python -m benchmarks.cliffs [--shapes 8x1000 128x100] [--only LiGRU ResNet]
"""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.families import HAND_WRITTEN, OF_RECIPES, Family
from benchmarks.options import make_parser, set_up
from benchmarks.tables import print_table
from benchmarks.timing import SHAPES, Step, peak_megabytes, race
from benchmarks.workloads import Batch, length_aware
from robust_sb.audit.verdict import AuditState
from robust_sb.core.diagnosis import tensors_in
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import layout_of, plain

FAMILIES = HAND_WRITTEN | OF_RECIPES
SPEECH, FRAMES = 0.85, 300


def batches(family: Family, rows: int, frames: int, device: torch.device) -> list[Any]:
    """Batches of other shapes each, as a loader gives them."""
    longest = round(frames * family.hop)
    sizes = [longest + i * max(round(family.hop), 1) for i in range(SHAPES)]
    return [Batch.even(rows, size, SPEECH, *family.step).tensors(device) for size in sizes]


def step_of(
    family: Family, model: Any, inputs: list[Any], is_ours: bool, train: bool, bf16: bool = False
) -> Step:
    """One step on the next batch, which carries its lengths as it does under ``run``."""
    turns: Iterator[tuple[Tensor, Tensor]] = itertools.cycle(inputs)

    def step() -> None:
        x, lengths = next(turns)
        model.train(train)
        with torch.set_grad_enabled(train), torch.autocast(x.device.type, torch.bfloat16, bf16):
            output = family.run(model, *(carry_both(x, lengths) if is_ours else (x, lengths)))
        if train:
            y = next(tensors_in(output))
            layout, gradient = layout_of(y), torch.ones_like(y := plain(y))
            if layout and layout.is_padded:  # As from a recipe's loss, which masks.
                gradient.masked_fill_(layout.padding(y), 0)
            y.backward(gradient)
            model.zero_grad()

    return step


def between_audits() -> AbstractContextManager[Any]:
    """Each kind of call gets its first audit only."""
    return patch.object(AuditState, "count_call", lambda watch, _: watch.verdict is None)


def measure(name: str, rows: int, frames: int, args: argparse.Namespace) -> list[str]:
    family = FAMILIES[name]
    stock = family.build().to(args.device)
    models = {"stock": stock, "ours": length_aware(stock)}
    rows = min(rows or family.rows, family.most_rows) * args.scale
    inputs, cells = batches(family, rows, frames, args.device), []
    for train in True, False:
        steps = {
            k: step_of(family, m, inputs, k == "ours", train, args.bf16) for k, m in models.items()
        }
        theirs, ours = race(steps, args.device, args.seconds, args.rounds, warm_up=1).values()
        cells += [f"{theirs.seconds * 1e3:.0f}"] * train + [f"{1 / ours.ratio:.2f}"]
        if train:
            before, after = (peak_megabytes(step, args.device) for step in steps.values())
            cells.append(f"{after / before:.2f}")
    return [name, *cells]


def main() -> None:
    parser = make_parser(__doc__, FAMILIES, 1.0)
    parser.add_argument("--rounds", type=int, default=5, help="least rounds for each race")
    parser.add_argument(
        "--shapes", nargs="+", default=[f"0x{FRAMES}"], help="ROWSxFRAMES, 0 for its own"
    )
    args = parser.parse_args()
    set_up(args)
    head = ["", "stock's step, ms", "training", "its memory", "validation"]
    with between_audits():
        for rows, frames in (map(int, shape.split("x")) for shape in args.shapes):
            title = f"{rows or 'Its own'} rows of up to {frames} frames at {SPEECH:.0%} speech"
            found = (measure(name, rows, frames, args) for name in args.only)
            print_table(f"{title}: cost over stock's", head, found)


if __name__ == "__main__":
    main()

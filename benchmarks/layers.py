"""Race robust_sb's layers against stock, one at a time.

python -m benchmarks.layers [--device cuda] [--only unit layer]
"""

import argparse
import copy
import math

import torch

from benchmarks import contestants
from benchmarks.contestants import Workload
from benchmarks.options import make_parser, set_up
from benchmarks.tables import Races, print_races, print_table
from benchmarks.timing import machine_limits, peak_megabytes, race

SHAPES = [(12, 16), (12, 100), (8, 400), (1, 250)]
SMALL_SHAPES = [(32, 20, 256), (8, 40, 256), (1, 16, 256), (1, 16, 3072)]
PASSES = {"forward": False, "with backward": True}


def race_all(
    loads: dict[str, Workload], args: argparse.Namespace, passes: dict[str, bool]
) -> Races:
    return {
        f"{label}, {name}": race(
            load.steps(load.models(), args.device, train), args.device, args.seconds
        )
        for label, load in loads.items()
        for name, train in passes.items()
    }


def unit(args: argparse.Namespace) -> None:
    rate, bandwidth = machine_limits(args.device)
    print(f"\nLimits: {rate / 1e9:.0f} G multiply-adds/s, {bandwidth / 1e9:.0f} GB/s")
    tables: dict[str, Races] = {name: {} for name in PASSES}
    costs = []
    for name, train in PASSES.items():
        for shape in SHAPES:
            load = contestants.gating_unit(*shape, 3072)
            rivals: dict[str, object] = {
                "stock": load.stock,
                "zero-padded": contestants.ZeroPaddedUnit(3072),
            }
            if not args.no_compile:
                torch.compiler.reset()
                rivals["stock, compiled"] = torch.compile(copy.deepcopy(load.stock), dynamic=False)
            steps = load.steps(rivals | load.models(), args.device, train)
            results = tables[name][str(shape)] = race(steps, args.device, 2 * args.seconds)
            # One convolution or three; 3 half-width tensors to read or write, or 8 with backward.
            size = math.prod(shape) * 1536
            limit = max(
                size * 31 * (3 if train else 1) / rate, size * 4 * (8 if train else 3) / bandwidth
            )
            kinds = "stock", "ours"
            costs.append(
                [f"{shape}, {name}"]
                + [f"{peak_megabytes(steps[kind], args.device):.0f}" for kind in kinds]
                + [f"{results[kind].seconds / limit:.1f}" for kind in kinds]
            )
        print_races(f"Gating unit, {name}", tables[name], mean=True)
    header = ["", "stock, MB", "ours, MB", "stock / limit", "ours / limit"]
    print_table("Peak memory, and time over the machine's limit", header, costs)


def small(args: argparse.Namespace) -> None:
    loads = {str(shape): contestants.gating_unit(*shape) for shape in SMALL_SHAPES}
    print_races("Gating unit, small shapes", race_all(loads, args, PASSES))


def layer(args: argparse.Namespace) -> None:
    loads = {str(shape): contestants.branchformer_layer(*shape) for shape in SHAPES}
    print_races("Branchformer layer", race_all(loads, args, {"training step": True}), mean=True)


def others(args: argparse.Namespace) -> None:
    print_races("Other tuned layers", race_all(contestants.other_tuned(), args, PASSES))
    print_races("Layers off the tuned path", race_all(contestants.untuned(), args, PASSES))


def growth(args: argparse.Namespace) -> None:
    rows = []
    for frames in (400, 1000, 2000, 4000):
        races = race_all({"": contestants.gating_unit(2, frames, 3072)}, args, PASSES).values()
        times = [results[kind].seconds for results in races for kind in ("stock", "ours")]
        rows.append([frames, *(f"{seconds / (2 * frames) * 1e6:.1f}" for seconds in times)])
    header = ["frames", *(f"{kind}, {name}" for name in PASSES for kind in ("stock", "ours"))]
    print_table("Gating unit, microseconds a frame", header, rows)


def main() -> None:
    sections = {section.__name__: section for section in (unit, small, layer, others, growth)}
    parser = make_parser(__doc__, sections, 2.0)
    args = parser.parse_args()
    set_up(args)
    for name in args.only:
        sections[name](args)


if __name__ == "__main__":
    main()

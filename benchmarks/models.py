"""Race length-aware encoders and whole models against stock, on batches of mixed lengths.

python -m benchmarks.models [--device cuda] [--only whole encoders]
"""

import argparse
import copy

import torch

from benchmarks import workloads
from benchmarks.options import make_parser, set_up
from benchmarks.tables import Races, print_races, print_table
from benchmarks.timing import Step, best_rate, peak_megabytes, race
from benchmarks.workloads import MIXED, NEARLY_FULL, Batch, length_aware, own_products, step

PASSES = {"forward": False, "training": True}
OURS = "length-aware"


def print_with_limits(
    title: str, races: Races, products: dict[str, int], device: torch.device
) -> None:
    """The limit is the time of the products on own frames. Training makes three of each."""
    rate = best_rate(device)
    limits = {
        name: f"{products[name] * (1 + 2 * name.endswith('training')) / rate / own.seconds:.0%}"
        for name, own in ((name, results[OURS]) for name, results in races.items())
    }
    print_races(title, races, last=(f"share of the limit, {rate / 5e8:.0f} GFLOP/s", limits))


def timed(model: torch.nn.Module, batch: Batch, train: bool, args: argparse.Namespace) -> Step:
    return step(model, batch.scaled(args.scale), args.device, train, varies=True, bf16=args.bf16)


def whole(args: argparse.Namespace) -> None:
    races, products = {}, {}
    cases = [(kind, 0.75) for kind in workloads.WHOLE] + [("Small recogniser", 0.6)]
    for kind, speech in cases:
        build, rows, longest = workloads.WHOLE[kind]
        stock, batch = build(), Batch.even(rows, longest, speech)
        models = {"stock": stock, OURS: length_aware(stock)}
        count = args.scale * own_products(stock, batch)
        for label, train in PASSES.items():
            steps = {key: timed(model, batch, train, args) for key, model in models.items()}
            name = f"{kind}, {speech:.0%}, {label}"
            races[name], products[name] = race(steps, args.device, args.seconds, args.rounds), count
    print_with_limits("From the waveform, by share of speech", races, products, args.device)


def encoders(args: argparse.Namespace) -> None:
    races, products, memory = {}, {}, []
    for kind in ("branchformer", "conformer"):
        stock = workloads.encoder(kind)
        ours, compiled = length_aware(stock), copy.deepcopy(stock)
        torch.compiler.reset()
        for layer in compiled.transformer.encoder.layers:  # type: ignore[union-attr]
            layer.compile(dynamic=False)  # The layers share one graph, which is sooner made.
        for batch in (MIXED,) if args.brief else (MIXED, NEARLY_FULL):
            count = args.scale * own_products(stock, batch)
            for label, train in PASSES.items():
                steps = {
                    "stock": timed(stock, batch, train, args),
                    OURS: timed(ours, batch, train, args),
                }
                rows = batch.scaled(args.scale)
                if not args.brief:
                    steps["stock, one at a time"] = step(stock, rows, args.device, train, True)
                if not (args.brief or args.no_compile):
                    steps["stock, compiled"] = step(compiled, rows, args.device, train)
                name = f"{kind.title()}, {batch.speech:.0%}, {label}"
                races[name] = race(steps, args.device, args.seconds, args.rounds)
                products[name] = count
                if train and batch is MIXED:
                    theirs, own = (peak_megabytes(steps[k], args.device) for k in ("stock", OURS))
                    memory.append([name, f"{theirs:.0f}", f"{own:.0f}", f"{own / theirs:.2f}"])
    print_with_limits("Encoders, by share of speech", races, products, args.device)
    print_table("Peak memory", ["", "stock, MB", f"{OURS}, MB", "share"], memory)


def skewed(args: argparse.Namespace) -> None:
    batch, rows = Batch([30 * 16000] + [16000] * 15), []
    models = {name: build for name, (build, _, _) in workloads.WHOLE.items() if "Small" not in name}
    for name, build in (models | {"wav2vec 2.0": workloads.Wav2Vec2}).items():
        ours = length_aware(stock := build())
        steps = {
            OURS: step(ours, batch, args.device, False),
            "stock's loop": step(stock, batch, args.device, False, alone=True),
            "our loop": step(ours, batch, args.device, False, alone=True),
        }
        _, *loops = race(steps, args.device, args.seconds, args.rounds).values()
        own, *peaks = (peak_megabytes(run, args.device) for run in steps.values())
        shares = *(loop.ratio for loop in loops), *(own / peak for peak in peaks)
        rows.append([name, *(f"{share:.2f}" for share in shares)])
    head = ["", "time, over stock's", "over ours", "memory, over stock's", "over ours"]
    print_table("30 s beside fifteen of 1 s, against a loop over the clips", head, rows)


def main() -> None:
    sections = {section.__name__: section for section in (whole, encoders, skewed)}
    parser = make_parser(__doc__, sections, 3.0)
    parser.add_argument("--rounds", type=int, default=4, help="least rounds for each race")
    parser.add_argument(
        "--brief", action="store_true", help="encoders at 60%%, against stock alone"
    )
    args = parser.parse_args()
    set_up(args)
    for name in args.only:
        sections[name](args)


if __name__ == "__main__":
    main()

"""Race length-aware encoders and whole models against stock, on batches of mixed lengths.

python -m benchmarks.models [--device cuda] [--only whole encoders] [--plot docs/performance.png]
"""

import argparse
import copy
from functools import partial

import torch

from benchmarks import workloads
from benchmarks.options import make_parser, set_up
from benchmarks.tables import Races, print_races, print_table
from benchmarks.timing import Step, peak_megabytes, race
from benchmarks.workloads import Batch, length_aware, step

PASSES = {"forward": False, "training": True}
MIXED = Batch([200, 180, 165, 150, 135, 120, 110, 100, 90, 75, 65, 50], (640,))
NEARLY_FULL = Batch.even(12, 200, 0.95, 640)
OURS = "length-aware"


def whole(args: argparse.Namespace) -> Races:
    races = {}
    for name, (build, rows, longest) in workloads.WHOLE.items():
        stock, batch = build(), Batch.even(rows, longest, 0.75)
        models = {"stock": stock, OURS: length_aware(stock)}
        for label, train in PASSES.items():
            steps = {kind: step(model, batch, args.device, train) for kind, model in models.items()}
            races[f"{name}, {label}"] = race(steps, args.device, args.seconds, args.rounds)
    print_races("From the waveform, at 75% speech", races)
    return races


def encoders(args: argparse.Namespace) -> Races:
    races, memory = {}, []
    for kind in ("branchformer", "conformer"):
        stock = workloads.encoder(kind)
        ours, compiled = length_aware(stock), copy.deepcopy(stock)
        torch.compiler.reset()
        for layer in compiled.transformer.encoder.layers:  # type: ignore[union-attr]
            layer.compile(dynamic=False)  # The layers share one graph, which is sooner made.
        for batch in (MIXED, NEARLY_FULL):
            for label, train in PASSES.items():
                steps = {
                    "stock": step(stock, batch, args.device, train),
                    OURS: step(ours, batch, args.device, train),
                    "stock, one at a time": step(stock, batch, args.device, train, alone=True),
                }
                if not args.no_compile:
                    steps["stock, compiled"] = step(compiled, batch, args.device, train)
                name = f"{kind.title()}, {batch.speech:.0%}, {label}"
                races[name] = race(steps, args.device, args.seconds, args.rounds)
                if train and batch is MIXED:
                    theirs, own = (peak_megabytes(steps[k], args.device) for k in ("stock", OURS))
                    memory.append([name, f"{theirs:.0f}", f"{own:.0f}", f"{own / theirs:.2f}"])
    print_races("Encoders, by share of speech", races)
    print_table("Peak memory", ["", "stock, MB", f"{OURS}, MB", "share"], memory)
    return races


def in_turn(*steps: Step) -> None:
    for run in steps:
        run()


def skewed(args: argparse.Namespace) -> Races:
    long, short, rows = [30 * 16000], [16000] * 15, []
    for kind in ("branchformer", "conformer"):
        model = length_aware(workloads.recogniser(kind))
        for label, train in PASSES.items():
            first, second, together = (
                step(model, Batch(sizes), args.device, train)
                for sizes in (long, short, long + short)
            )
            steps: dict[str, Step] = {
                "apart": partial(in_turn, first, second),
                "together": together,
            }
            time = 1 / race(steps, args.device, args.seconds, args.rounds)["together"].ratio
            sizes = [peak_megabytes(run, args.device) for run in (first, second, together)]
            rows.append(
                [f"{kind.title()}, {label}", f"{time:.2f}", f"{sizes[2] / sum(sizes[:2]):.2f}"]
            )
    title = "30 s beside fifteen of 1 s, from the waveform, over the sum of the two groups apart"
    print_table(title, ["", "time", "memory"], rows)
    return {}


def plot(races: Races, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.27 * len(races) + 0.7), layout="constrained")
    axes, bars = figure.subplots(), [results[OURS] for results in races.values()]
    spread = [[bar.ratio - bar.low for bar in bars], [bar.high - bar.ratio for bar in bars]]
    colours = ["tab:orange" if name.endswith("training") else "tab:blue" for name in races]
    axes.barh(list(races), [bar.ratio for bar in bars], xerr=spread, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="length-aware, times as fast as stock's batch", ylim=(len(races) - 0.4, -0.6))
    figure.savefig(path, dpi=100)


def main() -> None:
    sections = {section.__name__: section for section in (whole, encoders, skewed)}
    parser = make_parser(__doc__, sections, 3.0)
    parser.add_argument("--rounds", type=int, default=4, help="least rounds for each race")
    parser.add_argument("--plot", help="write the speeds to this PNG")
    args = parser.parse_args()
    set_up(args)
    races = {label: row for name in args.only for label, row in sections[name](args).items()}
    if args.plot:
        plot(races, args.plot)


if __name__ == "__main__":
    main()

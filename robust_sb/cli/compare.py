"""``robust-sb compare``: its options, its output and its exit status."""

import argparse
import contextlib
import sys
from pathlib import Path

from robust_sb.cli import options
from robust_sb.running.compare import table
from robust_sb.running.compare.metrics import Comparison
from robust_sb.running.compare.trials import BATCH_SIZE, Utterances, run_trials
from robust_sb.running.script import RecipeError
from robust_sb.running.trained import Trained, with_trained_brain
from robust_sb.swap.policy import PolicyError
from robust_sb.utils.checkpoints import CheckpointError

OURS = ("--batch-size", "--sample", "--silence", "--plot", "--json")


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    compare = subparsers.add_parser(
        "compare",
        allow_abbrev=False,
        help="find the padding policy that suits a trained recipe",
        description="Load a recipe's checkpoint, and decode its validation set under each padding "
        "policy, one utterance at a time and in sorted and shuffled batches. Give it the "
        "arguments with which you trained. It trains nothing and leaves the run's files alone.",
        epilog="Exit status: 0 with a result, 2 when it could not compare.",
    )
    add = compare.add_argument
    add(
        "--batch-size",
        type=options.count,
        metavar="N",
        help=f"utterances in a batch (default: the recipe's if above 1, else {BATCH_SIZE})",
    )
    add("--sample", type=options.count, metavar="N", help="decode only N random utterances")
    add(
        "--silence",
        type=options.seconds,
        metavar="SECONDS",
        help="what that policy extends clips to (default: as recorded, or stock's minimum)",
    )
    add("--plot", type=Path, metavar="FILE.png", help="save the scores as bars (needs matplotlib)")
    add("--json", action="store_true", help="print one JSON object")
    options.add_recipe(compare)
    compare.set_defaults(handler=handle)


def handle(args: argparse.Namespace, unclaimed: list[str]) -> int:
    """Returns 0 with a result, and 2 when it could not compare."""

    def work(run: Trained) -> Comparison:
        utterances = Utterances(run.loader, args.sample, args.batch_size)
        return run_trials(run.brain, utterances, run.keys, args.silence)

    try:
        for word in *unclaimed, *args.arguments:
            flag = word.partition("=")[0]
            # After the script, --fallback may be a key of its YAML.
            if flag in ("--length-aware", "--no-length-aware") or (
                flag == "--fallback" and word in unclaimed
            ):
                raise RecipeError(f"compare tries every policy, so leave out {flag}.")
        options.check_recipe(args, unclaimed, OURS)
        if args.plot:
            options.plot_file(args.plot, RecipeError)
            args.plot = args.plot.absolute()
        with contextlib.redirect_stdout(sys.stderr):  # Recipes print.
            result = with_trained_brain(args.script, args.arguments, work)
    except (RecipeError, CheckpointError, PolicyError) as error:
        return options.fail(error)
    recipe = [str(args.script), *args.arguments]
    print(table.as_json(result) if args.json else table.as_text(result, recipe))
    if args.plot:
        table.save_plot(result, args.plot)
    return 0

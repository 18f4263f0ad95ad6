"""``robust-sb run``: its options and its exit status."""

import argparse
from functools import partial

from robust_sb.check.preflight import PreflightError
from robust_sb.cli import options
from robust_sb.ragged.notices import InexactError
from robust_sb.running.dry_run import dry_run
from robust_sb.running.launch import launch
from robust_sb.running.script import RecipeError
from robust_sb.swap.conversion import FALLBACKS
from robust_sb.swap.policy import Policy, PolicyError

OURS = (
    *("--length-aware", "--no-length-aware", "--strict", "--fallback", "--silence"),
    *("--dry-run", "--preflight", "--no-preflight"),
)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    run = subparsers.add_parser(
        "run",
        allow_abbrev=False,
        help="run a SpeechBrain recipe with robust modules, and no file edited",
        description="Run a recipe's script as Python would. Each Brain that it builds is "
        "converted, leaves out bad audio, and loses no epoch to a stop in validation.",
        epilog="For several processes: torchrun --nproc_per_node 2 -m robust_sb run ... "
        "Exit status: the recipe's; 1 if a tried batch or --strict fails; 2 for bad arguments.",
    )
    add = run.add_argument
    add(
        "--length-aware",
        action=argparse.BooleanOptionalAction,
        help="give each utterance the result it gets alone, or keep SpeechBrain's arithmetic "
        "(default: what the checkpoints record, and length-aware for a new run)",
    )
    add("--strict", action="store_true", help="stop where a row may differ from itself alone")
    add("--fallback", choices=FALLBACKS, help="padding for input too short to reflect (zeros)")
    add(
        "--silence",
        type=partial(options.seconds, may_be_zero=True),
        metavar="SECONDS",
        help="extend shorter waveforms to this duration (0: not at all)",
    )
    either = run.add_mutually_exclusive_group().add_argument
    either("--dry-run", action="store_true", help="try each split's worst batches, and stop")
    either("--preflight", action="store_true", help="try the worst batches, then train")
    either("--no-preflight", action="store_true", help="try none (the default)")
    options.add_recipe(run)
    run.set_defaults(handler=handle)


def handle(args: argparse.Namespace, unclaimed: list[str]) -> int:
    """Returns 0 if the script comes to its end. Its own errors and exits pass through."""
    policy = Policy(args.fallback, args.length_aware, args.silence, args.strict or None)
    try:
        options.check_recipe(args, unclaimed, OURS)
        if args.strict and args.length_aware is False:
            raise RecipeError("--strict needs --length-aware, whose promise it enforces.")
        if args.dry_run:
            dry_run(args.script, args.arguments, policy)
        else:
            launch(args.script, args.arguments, policy, args.preflight)
    except (RecipeError, PolicyError) as error:
        return options.fail(error)
    except InexactError as error:
        return options.fail(f"{error}\n\nTo go on with a warning, leave out --strict.", 1)
    except PreflightError as error:
        advice = "" if args.dry_run else "\n\nTo train all the same, leave out --preflight."
        return options.fail(f"{error}{advice}", 1)
    return 0

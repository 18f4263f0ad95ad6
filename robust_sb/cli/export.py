"""``robust-sb export``: its options, its output and its exit status."""

import argparse
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from robust_sb.cli import options
from robust_sb.running.script import RecipeError
from robust_sb.shipping.export import export
from robust_sb.swap.policy import PolicyError
from robust_sb.utils.checkpoints import CheckpointError


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "export",
        allow_abbrev=False,
        help="make a trained recogniser or classifier into a folder that from_hparams loads",
        description="Write the model that a recipe tests to a folder, and prove that it gives the "
        "recipe's results. Give it the arguments with which you trained. The run stays as it is.",
        epilog="Exit status: 0 with a folder, 2 with none.",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="FOLDER", help="the new folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is there")
    options.add_recipe(parser)
    parser.set_defaults(handler=handle)


def handle(args: argparse.Namespace, unclaimed: list[str]) -> int:
    try:
        options.check_recipe(args, unclaimed, ("--to", "--overwrite"))
        with redirect_stdout(sys.stderr):  # Recipes print.
            interface = export(args.script, args.arguments, args.to, args.overwrite)
    except (RecipeError, CheckpointError, PolicyError) as error:
        return options.fail(error)
    print(f"Load it with SpeechBrain's {interface}.from_hparams({str(args.to)!r}).")
    if interface.endswith("ASR"):
        print(f"Or run: robust-sb transcribe {shlex.quote(str(args.to))} AUDIO")
    return 0

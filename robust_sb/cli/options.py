"""What several subcommands ask of their arguments."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from robust_sb.core.diagnosis import printable
from robust_sb.running.script import RecipeError
from robust_sb.swap.policy import LONGEST_SILENCE


def add_recipe(parser: argparse.ArgumentParser) -> None:
    """Add the script, and all that follows it as the script's own arguments."""
    parser.add_argument("script", type=Path, metavar="train.py", help="the recipe's script")
    about = "its hparams.yaml and its own arguments"
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help=about)


def check_recipe(args: argparse.Namespace, unclaimed: list[str], ours: Collection[str]) -> None:
    """Raise ``RecipeError`` unless there is a script, with ``ours`` and no others before it."""
    usage = f"robust-sb {args.command} [{' | '.join(ours)}] train.py hparams.yaml [--key value]"
    if unclaimed:
        raise RecipeError(f"{unclaimed[0]} is not our option, so it belongs at the end: {usage}")
    if args.script.suffix in (".yaml", ".yml"):
        raise RecipeError(f"The recipe's script comes before {args.script}: {usage}")
    if not args.script.is_file():
        raise RecipeError(f"There is no script at {args.script}.")
    first = next(iter(args.arguments), "")
    if first.endswith((".yaml", ".yml")) and first[0] != "-" and not Path(first).is_file():
        raise RecipeError(f"There is no YAML file at {first}.")
    for word, following in pairwise([*args.arguments, "-"]):
        flag, equals, _ = word.partition("=")
        # Our recipe has a key called preflight, which takes a value.
        has_value = flag == "--preflight" and (equals or not following.startswith("-"))
        if flag in ours and not (has_value or _is_the_recipes(flag, args.script, Path(first))):
            raise RecipeError(f"{flag} is our option, so it belongs before the script: {usage}")


def _is_the_recipes(flag: str, script: Path, yaml: Path) -> bool:
    """Whether a flag such as --silence is also the script's option or a key of its YAML."""
    is_key = yaml.is_file() and f"\n{flag[2:]}:".encode() in b"\n" + yaml.read_bytes()
    return is_key or flag.encode() in script.read_bytes()


def plot_file(path: Path, error: type[Exception]) -> None:
    """Raise ``error`` unless a plot can be saved at ``path``."""
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise error(f"--plot takes a .png file in a folder that exists, not {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise error("--plot needs matplotlib: pip install 'robust-sb[plot]'.")


def seconds(text: str, may_be_zero: bool = False) -> float:
    if not (0 < (value := float(text)) <= LONGEST_SILENCE or (may_be_zero and value == 0)):
        least = "from 0" if may_be_zero else "above 0 and"
        raise argparse.ArgumentTypeError(
            f"takes seconds, {least} up to {LONGEST_SILENCE}, not {text}"
        )
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return value


def drop_output() -> None:
    """After a broken pipe, as in ``| head``. Python would fail again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def fail(error: Exception | str, status: int = 2) -> int:
    """Print ``error`` without a traceback, and return ``status``."""
    lines = map(printable, f"robust-sb: error: {error}".split("\n"))
    print(*lines, sep="\n", file=sys.stderr)
    return status

"""The ``robust-sb`` command.

Each subcommand is a module with ``add_parser(subparsers)``, which sets the default ``handler``: a
function of the parsed arguments and of those that no option claimed, returning the exit status. To
pass on a script's arguments untouched, declare them with ``nargs=argparse.REMAINDER``.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from robust_sb import __version__

COMMANDS = ("run", "export", "transcribe", "compare", "check")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args, unclaimed = _parser(next(iter(argv), "")).parse_known_args(argv)
    return args.handler(args, unclaimed)


def _parser(first: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="robust-sb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"robust-sb {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    # Only the one that is named, so that a recipe's process does not load FFmpeg, say.
    for command in [first] if first in COMMANDS else COMMANDS:
        importlib.import_module(f"{__name__}.{command}").add_parser(subparsers)
    return parser

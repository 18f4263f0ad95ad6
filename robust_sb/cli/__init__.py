"""The ``robust-sb`` command.

Each subcommand is a module with ``add_parser(subparsers)``, which sets the default ``handler``: a
function of the parsed arguments and of those that no option claimed, returning the exit status. To
pass on a script's arguments untouched, declare them with ``nargs=argparse.REMAINDER``.
"""

import argparse
from collections.abc import Sequence

from robust_sb import __version__
from robust_sb.cli import check, compare, export, run, transcribe


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args, unclaimed = _parser().parse_known_args(argv)
    return args.handler(args, unclaimed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="robust-sb", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"robust-sb {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (run, export, transcribe, compare, check):
        command.add_parser(subparsers)
    return parser

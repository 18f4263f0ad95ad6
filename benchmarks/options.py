"""The command line that the timed benchmarks share."""

import argparse
import logging
from collections.abc import Iterable

import torch


def make_parser(
    about: str | None, sections: Iterable[str], seconds: float
) -> argparse.ArgumentParser:
    parser, names = argparse.ArgumentParser(description=about), list(sections)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scale", type=int, default=1, help="times the rows, to fill a GPU")
    parser.add_argument("--seconds", type=float, default=seconds, help="least time for each race")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--bf16", action="store_true", help="cliffs and models, under autocast")
    parser.add_argument("--no-compile", action="store_true", help="for a machine with no compiler")
    return parser


def set_up(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    print(f"torch {torch.__version__} on {name}, {args.threads} threads, scale {args.scale}.")
    print("Speeds are multiples of stock's: the median, then the quartiles.")

"""``robust-sb transcribe``: its options, its output and its exit status."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from robust_sb.cli import options
from robust_sb.core.diagnosis import printable
from robust_sb.corpus.errors import ManifestError
from robust_sb.shipping.inputs import TranscribeError
from robust_sb.shipping.transcribe import BATCH_SECONDS, Transcript, transcribe


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "transcribe",
        allow_abbrev=False,
        help="transcribe files, folders or a manifest",
        description="Give each recording the text that it gets alone, the shortest first. A "
        "SpeechBrain model's YAML is code, so use only models that you trust.",
        epilog="Exit status: 0 when all is done, 1 if a file failed, 2 when it could not start.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or hub name, of SpeechBrain or of transformers")
    add("audio", metavar="AUDIO", nargs="+", help="audio files, folders or manifests")
    add("--output", type=Path, metavar="FILE.jsonl", help="write JSON lines, and not to the screen")
    add("--overwrite", action="store_true", help="replace the output file if it exists")
    add("--device", metavar="D", help="such as cpu or cuda:0 (default: a GPU if there is one)")
    add(
        "--max-batch-seconds",
        type=float,
        default=BATCH_SECONDS,
        metavar="S",
        help=f"the most audio in a batch, with its padding (default: {BATCH_SECONDS:g})",
    )
    add("--data_folder", metavar="FOLDER", help="a manifest's $data_root (default: its own folder)")
    parser.set_defaults(handler=handle)


def handle(args: argparse.Namespace, unclaimed: list[str]) -> int:
    """Returns 0 when all is done, 1 if a file failed, and 2 when it could not start."""
    screen, audio = sys.stdout, [*args.audio, *unclaimed]
    folders = dict.fromkeys(
        ("data_root", "data_folder") if args.data_folder else (), args.data_folder
    )
    try:
        if unknown := [word for word in unclaimed if word.startswith("-")]:
            raise TranscribeError(f"{unknown[0]} is not an option of robust-sb transcribe.")
        _check_output(args, audio)
        with redirect_stdout(sys.stderr):  # Models print.
            settings = {"device": args.device, "max_batch_seconds": args.max_batch_seconds}
            results = transcribe(args.model, audio, replacements=folders, **settings)
            if args.output is None:
                return _write(results, screen, as_json=False)
            mode = "w" if args.overwrite else "x"
            with open(args.output, mode, encoding="utf-8", errors="backslashreplace") as file:
                return _write(results, file, as_json=True)
    except BrokenPipeError:
        options.drop_output()
        return 0
    except (TranscribeError, ManifestError, OSError) as error:
        return options.fail(error)


def _check_output(args: argparse.Namespace, audio: list[str]) -> None:
    if args.output is None:
        return
    if not args.output.parent.is_dir():
        raise TranscribeError(f"There is no folder {args.output.parent} for the output.")
    if args.output.exists():
        if any(os.path.exists(name) and args.output.samefile(name) for name in audio):
            raise TranscribeError(f"{args.output} is also an input. Name another output.")
        if not args.overwrite:
            raise TranscribeError(f"{args.output} exists. Name another, or add --overwrite.")


def _write(results: Iterator[Transcript], file: Any, as_json: bool) -> int:
    status = 0
    for result in results:
        name = printable(result.id or result.path)
        with tqdm.external_write_mode(file=sys.stderr):
            if result.error is not None:
                status = 1
                print(f"robust-sb: {name}: {printable(result.error)}", file=sys.stderr)
            if as_json:
                fields = {key: v for key, v in result._asdict().items() if v is not None}
                print(json.dumps(fields, ensure_ascii=False), file=file, flush=True)
            elif result.text is not None:
                line = f"{name}\t{printable(result.text)}".encode(file.encoding, "backslashreplace")
                print(line.decode(file.encoding), file=file, flush=True)
    return status

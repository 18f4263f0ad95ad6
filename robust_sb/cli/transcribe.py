"""``robust-sb transcribe``: its options, its output and its exit status."""

import argparse
import os
import sys
from contextlib import redirect_stdout

from tqdm import tqdm

from robust_sb.cli import options
from robust_sb.core.diagnosis import printable
from robust_sb.corpus.errors import ManifestError
from robust_sb.shipping.inputs import TranscribeError
from robust_sb.shipping.loading import PRECISIONS
from robust_sb.shipping.transcribe import transcribe

_PASSED = "output overwrite resume language channel device precision max_batch_seconds"


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "transcribe",
        allow_abbrev=False,
        help="transcribe audio and video files, folders or a manifest",
        description="Give each recording the text that it gets alone, the shortest first. A "
        "SpeechBrain model's YAML is code, so use only models that you trust.",
        epilog="Exit status: 0 when all is done, 1 if a file failed, 2 when it could not start.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or hub name, of SpeechBrain or of transformers")
    add("audio", metavar="AUDIO", nargs="+", help="files, folders or manifests")
    add("--output", metavar="FILE.jsonl", help="write JSON lines, and not to the screen")
    add("--overwrite", action="store_true", help="replace the output file if it exists")
    add("--resume", action="store_true", help="keep the output's texts, and do the rest")
    add("--language", metavar="CODE", help="for Whisper (default: detected) or MMS")
    add("--channel", metavar="N", help="one channel, from 0, or 'each' (default: their mix)")
    add("--device", metavar="D", help="such as cpu or cuda:0 (default: a GPU if there is one)")
    add("--precision", choices=PRECISIONS, default="fp32", help="for autocast (default: fp32)")
    about = "the most audio in a batch, with its padding (default: 60, or 240 for Whisper)"
    add("--max-batch-seconds", type=float, metavar="S", help=about)
    add("--data_folder", metavar="FOLDER", help="a manifest's $data_root (default: its own folder)")
    parser.set_defaults(handler=handle)


def handle(args: argparse.Namespace, unclaimed: list[str]) -> int:
    screen, status = sys.stdout, 0
    settings = {name: getattr(args, name) for name in _PASSED.split()}
    if args.data_folder:
        settings["replacements"] = dict.fromkeys(("data_root", "data_folder"), args.data_folder)
    # Their advice is for whoever calls them. What matters of it, we check and say ourselves.
    for name in "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY":
        os.environ.setdefault(name, "error")
    try:
        if unknown := [word for word in unclaimed if word.startswith("-")]:
            raise TranscribeError(f"{unknown[0]} is not an option of robust-sb transcribe.")
        with redirect_stdout(sys.stderr):  # Models print.
            for result in transcribe(args.model, [*args.audio, *unclaimed], **settings):
                name = printable(result.id or result.path)
                name += f" (channel {result.channel})" if args.channel == "each" else ""
                with tqdm.external_write_mode(file=sys.stderr):
                    if result.error is not None:
                        status = 1
                        print(f"robust-sb: {name}: {printable(result.error)}", file=sys.stderr)
                    elif args.output is None:
                        line = f"{name}\t{printable(result.text or '')}"
                        data = line.encode(screen.encoding, "backslashreplace")
                        print(data.decode(screen.encoding), file=screen, flush=True)
    except BrokenPipeError:
        options.drop_output()
    except (TranscribeError, ManifestError, OSError) as error:
        return options.fail(error)
    return status

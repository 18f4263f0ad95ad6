"""``robust-sb check``: its options, its output and its exit status."""

import argparse
import contextlib
import io
import os
import sys
from itertools import pairwise
from pathlib import Path

import speechbrain

from robust_sb.check import report
from robust_sb.check.checking import run_check
from robust_sb.check.hparams import Hparams
from robust_sb.check.pipeline import USUAL_KEYS
from robust_sb.check.report import CheckError, Result
from robust_sb.cli.options import drop_output, fail, plot_file
from robust_sb.core.diagnosis import describe, printable
from robust_sb.corpus.errors import ManifestError, MissingReplacementError, shorten
from robust_sb.corpus.segments import UNITS


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    check = subparsers.add_parser(
        "check",
        allow_abbrev=False,
        help="hold a recipe's data against its model",
        description="Measure the shortest audio that a recipe's model can run, and list the "
        "utterances that would fail. A HyperPyYAML file is code: loading it runs the Python that "
        "it names, so check only files that you trust.",
        epilog="Any other --key value overrides that key of the YAML, as in a recipe. "
        "Exit status: 0 when clean, 1 with findings, 2 when it could not check.",
    )
    add = check.add_argument
    add("hparams", metavar="HPARAMS.yaml", help="the recipe's hyperparameter file")
    add(
        "--manifest",
        action="append",
        default=[],
        metavar="FILE",
        help="a CSV, JSON or NeMo manifest; repeat it for several "
        "(default: the training, validation and test manifests that the YAML names)",
    )
    add(
        "--pipeline",
        metavar="KEY,KEY",
        help="the YAML keys from waveform to encoder output, or 'none' to check the data alone "
        f"(default: those present of {', '.join(USUAL_KEYS)})",
    )
    add(
        "--tokenizer",
        metavar="char|FILE",
        help="check CTC targets, as characters or with this SentencePiece model "
        "(default: char if the YAML's token_type is char)",
    )
    add(
        "--replace",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a value for $NAME in the manifests (default: data_root is the YAML's data_folder)",
    )
    add("--audio-column", metavar="NAME", help="the column with the audio (default: wav)")
    add(
        "--audio-path",
        metavar="TEMPLATE",
        help="for a recipe that builds its paths from columns: '{data_root}/fold{fold}/{wav}'",
    )
    add("--text-column", metavar="NAME", help="the transcript's column (default: wrd, words, text)")
    add(
        "--segment-unit",
        choices=UNITS,
        help="what the start, stop and end columns count (default: their values tell)",
    )
    depth = check.add_mutually_exclusive_group().add_argument
    depth("--no-audio", action="store_true", help="trust the declared durations and open no audio")
    depth("--decode", action="store_true", help="read every sample, to find NaN and damage")
    add("--jobs", type=int, default=2, metavar="N", help="files to read at once (default: 2)")
    add("--plot", type=Path, metavar="FILE.png", help="save the histogram (needs matplotlib)")
    add("--json", action="store_true", help="print one JSON object with every finding")
    check.set_defaults(handler=handle)


def handle(args: argparse.Namespace, overrides: list[str]) -> int:
    """Returns 0 when clean, 1 with findings, and 2 when it could not check."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Code that the YAML runs may print.
            result = _check(args, overrides)
    except Exception as error:  # Python's own status for a crash, 1, would read as "findings".
        known = isinstance(error, CheckError | ManifestError)
        message = str(error) if known else f"Could not check. {describe(error)}"
        if isinstance(error, MissingReplacementError):
            message += " Use --replace NAME=VALUE; data_root also follows --data_folder."
        return fail(printable(shorten(message)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(report.as_json(result) if args.json else report.as_text(result), flush=True)
    except BrokenPipeError:
        drop_output()
    return 1 if result.findings else 0


def _check(args: argparse.Namespace, overrides: list[str]) -> Result:
    for before, word in pairwise(["", *overrides]):
        # SpeechBrain would append a stray word to the value before it. Lists may hold spaces.
        is_value = (before.startswith("--") and "=" not in before) or before.endswith((",", ":"))
        if not (word.startswith("--") or is_value):
            raise CheckError(
                f"Unexpected argument {word!r}. Overrides look like --key value, and each manifest "
                "needs its own --manifest."
            )
    if args.jobs < 1:
        raise CheckError(f"--jobs must be at least 1, not {args.jobs}.")
    for pair in args.replace:
        if "=" not in pair:
            raise CheckError(f"--replace takes NAME=VALUE, not {pair!r}.")
    for path in args.manifest:
        if not os.path.exists(path):
            raise CheckError(f"There is no manifest at {path}.")
    if args.plot:
        plot_file(args.plot, CheckError)
    keys = None if args.pipeline is None else args.pipeline.replace(",", " ").split()
    _, _, override_yaml = speechbrain.parse_arguments([args.hparams, *overrides])
    options = {key: vars(args)[key] for key in ("jobs", "decode", "audio_path", "segment_unit")}
    options |= {"audio_key": args.audio_column, "text_key": args.text_column}
    options["read_audio"] = not args.no_audio
    replacements = dict(pair.split("=", 1) for pair in args.replace)
    hparams, keys = Hparams(args.hparams, override_yaml), [] if keys == ["none"] else keys
    result = run_check(hparams, args.manifest, keys, args.tokenizer, replacements, **options)
    if args.plot:
        report.save_plot(result, args.plot)
    return result

"""What ``transcribe`` gives: a line for each recording, in a file that can be resumed."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from speechbrain.utils.edit_distance import accumulatable_wer_stats

from robust_sb.shipping.inputs import TranscribeError


class Transcript(NamedTuple):
    """One recording's ``text``, or the ``error`` that it met.

    ``id`` is its ID in a manifest, and ``channel`` the one that was asked for.
    """

    path: str
    text: str | None = None
    error: str | None = None
    id: str | None = None
    channel: int | None = None


def earlier_results(output: Path, overwrite: bool, resume: bool) -> list[Transcript]:
    """The texts that ``output`` has, if the call resumes. Raises unless it may be written."""
    if output.suffix.lower() not in ("", ".jsonl", ".json", ".ndjson"):
        raise TranscribeError(f"The output is JSON lines. Name it {output.with_suffix('.jsonl')}.")
    if not output.parent.is_dir():
        raise TranscribeError(f"There is no folder {output.parent} for the output.")
    if overwrite or not output.is_file():
        return []
    if not resume:
        raise TranscribeError(f"{output} exists. Add --resume or --overwrite, or name another.")
    *lines, last = output.read_bytes().split(b"\n")
    try:
        lines += [last] if last.endswith(b'"}') or not b'{"path": '.startswith(last[:9]) else []
        results = [Transcript(**json.loads(line)) for line in lines if line.strip()]
    except (ValueError, TypeError) as error:
        raise TranscribeError(f"{output} is not an output of transcribe ({error}).") from error
    return [result for result in results if result.text is not None]


def written(
    output: Path, kept: list[Transcript], new: Iterable[Transcript]
) -> Iterator[Transcript]:
    """Yield each new result once it is in the file, which starts with those that are ``kept``."""

    def line(result: Transcript) -> bytes:
        fields = {key: value for key, value in result._asdict().items() if value is not None}
        return f"{json.dumps(fields, ensure_ascii=False)}\n".encode(errors="backslashreplace")

    if kept:  # A stop now must not lose them.
        (draft := output.with_name(f".{output.name}.part")).write_bytes(b"".join(map(line, kept)))
        os.replace(draft, output.resolve())
    with output.open("ab" if kept else "wb", buffering=0) as file:
        for result in new:
            file.write(line(result))
            yield result


def word_error_rate(references: Iterable[str], texts: Iterable[str]) -> float:
    """In percent, without case and punctuation."""
    words = (
        [re.findall(r"[^\s.,;:!?\"()…-]+", t.casefold()) for t in s] for s in (references, texts)
    )
    return float(accumulatable_wer_stats(*words)["WER"])

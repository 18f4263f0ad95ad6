"""A manifest in memory, the columns that have a meaning, and the limits of every format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robust_sb.corpus.errors import ManifestError

MAX_FIELD_LENGTH = 131_072
MAX_NESTING = 16
MAX_TITLE_LINES = 100

# Each is in order of preference. A model's input comes before its target.
AUDIO_COLUMNS = (
    *("wav", "audio", "file", "path", "file_path", "audio_path", "wav_path"),
    *("mix_wav", "noisy_wav", "clean_wav", "src_audio", "file_name"),
)
AUDIO_SUFFIXES = ("_wav", "_audio")
TEXT_COLUMNS = ("wrd", "words", "text", "transcript", "transcription", "sentence", "trans")
LENGTH_COLUMNS = ("duration", "length")
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Entry(NamedTuple):
    """One utterance. ``line`` is where its row starts in a file of rows, else None."""

    id: str
    fields: dict[str, Any]
    line: int | None


@dataclass
class Manifest:
    """A manifest's entries in the file's order, repeated IDs included.

    ``notes`` tell what was skipped or assumed. ``delimiter`` is None unless the file is a table.
    Fields have lower-case names, and ``spellings`` holds the names as the file writes them.
    """

    path: str
    format: str
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None
    spellings: set[str] = field(default_factory=set)

    def where(self, entry: Entry) -> str:
        """The file and the place in it, for a message."""
        return f"{self.path}, " + (f"line {entry.line}" if entry.line else f"entry {entry.id!r}")


def first_repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def read_numbers(manifest: Manifest, entries: list[Entry], column: str, remedy: str) -> list[float]:
    """These entries' values. The whole column decides what one such as 1,234 means."""
    texts = [value for entry in entries if isinstance(value := entry.fields[column], str)]
    marks = {"."}
    if any("," in text for text in texts):
        clear = [text for text in texts if not MAYBE_THOUSANDS.fullmatch(text)]
        marks = {mark for mark in ".," if any(mark in text for text in clear)}
        if not marks and manifest.delimiter == ";":
            marks = {","}
    numbers = []
    for entry in entries:
        value = entry.fields[column]
        text = str(value)
        if marks != {"."} or "," in text:
            doubtful = isinstance(value, str) and MAYBE_THOUSANDS.fullmatch(text)
            if doubtful and marks != {text[-4]}:
                raise ambiguous(manifest, entry, column)
        try:
            numbers.append(float(text.replace(",", ".")))
        except ValueError:
            raise ManifestError(
                f"{manifest.where(entry)}: the {column} of {entry.id!r} is {text[:80]!r}, which is "
                f"not a number. {remedy}"
            ) from None
    return numbers


def ambiguous(manifest: Manifest, entry: Entry, column: str) -> ManifestError:
    """The error for a value such as 1,234 that its column does not settle."""
    text = entry.fields[column]
    return ManifestError(
        f"{manifest.where(entry)}: the {column} {text!r} is ambiguous, since {text[-4]!r} could "
        f"mark decimals or thousands. Write every {column} with a decimal point and no thousands "
        "separator."
    )

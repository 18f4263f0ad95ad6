"""A manifest in memory, the columns that have a meaning, and the limits of every format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    """The first name that comes a second time."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None

"""SpeechBrain's CSV and JSON manifests, read the way people and spreadsheets save them."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from speechbrain.dataio.dataset import DynamicItemDataset

MAX_FIELD_LENGTH = 131_072
MAX_NESTING = 16
MAX_TITLE_LINES = 100

AUDIO_COLUMNS = ("wav", "audio", "file", "path", "file_path", "audio_path", "wav_path")
TEXT_COLUMNS = ("wrd", "words", "text", "transcript", "transcription", "sentence")
LENGTH_COLUMNS = ("duration", "length")

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_VARIABLE = {"csv": re.compile(r"\$([\w.]+)"), "json": re.compile(r"\{\{|\}\}|\{(\w+)\}")}
# A path may also use the other format's way of writing a variable.
_PATH_VARIABLE = {
    "csv": re.compile(r"\$([\w.]+)|\$?\{(\w+)\}"),
    "json": re.compile(r"\{\{|\}\}|\$?\{(\w+)\}|\$([\w.]+)"),
}
_COUNT = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class ManifestError(ValueError):
    """A manifest cannot be read, or can be read in more than one way."""


class MissingReplacementError(ManifestError):
    """An audio path holds a variable that was given no value."""


class Entry(NamedTuple):
    """One utterance. ``line`` is where its row starts in a CSV file, and None in JSON."""

    id: str
    fields: dict[str, Any]
    line: int | None


@dataclass
class Manifest:
    """A manifest's entries in the file's order, repeated IDs included."""

    path: str
    format: str
    entries: list[Entry]

    def where(self, entry: Entry) -> str:
        """The file and the place in it, for a message."""
        return f"{self.path}, " + (f"line {entry.line}" if entry.line else f"entry {entry.id!r}")


def load_dataset(
    path: str | os.PathLike[str], replacements: Mapping[str, Any] | None = None
) -> DynamicItemDataset:
    """Load a manifest, in place of ``DynamicItemDataset.from_csv`` or ``from_json``.

    Column names are put in lower case. ``duration`` and ``length`` become floats, and ``start`` and
    ``stop`` integers, or None where blank. Other CSV columns stay text.

    Arguments
    ---------
    path : str or Path
        A CSV file with an ``ID`` column, or a JSON object that maps IDs to their fields.
    replacements : dict
        Values for ``$name`` in CSV and ``{name}`` in JSON. An unknown name is an error in the audio
        path and plain text anywhere else.

    Raises
    ------
    ManifestError
        With the file, the line and the cause.
    """
    manifest = read_manifest(path, replacements)
    data: dict[str, dict[str, Any]] = {}
    for entry in manifest.entries:
        if entry.id in data:
            raise ManifestError(
                f"{manifest.where(entry)}: duplicate ID {entry.id!r}. Give each utterance its own."
            )
        data[entry.id] = entry.fields
    return DynamicItemDataset(data)


def read_manifest(
    path: str | os.PathLike[str], replacements: Mapping[str, Any] | None = None
) -> Manifest:
    """Read what ``load_dataset`` reads, but keep line numbers and entries with a repeated ID."""
    name = os.fspath(path)
    text = _read_text(name)
    if not text or text.isspace():
        raise ManifestError(f"{name} is empty.")
    suffix = Path(name).suffix.lower()
    if suffix == ".json" or (suffix not in (".csv", ".tsv") and re.match(r"\s*[{\[]", text)):
        manifest, delimiter = Manifest(name, "json", _json_entries(name, text)), None
    else:
        line, delimiter = _find_header(name, text)
        manifest = Manifest(name, "csv", _csv_entries(name, text, line, delimiter))
    if not manifest.entries:
        raise ManifestError(f"{name} lists no utterances.")
    for column in LENGTH_COLUMNS:
        _parse_lengths(manifest, column, comma_is_decimal=delimiter == ";")
    for entry in manifest.entries:
        try:
            _resolve(entry.fields, manifest.format, replacements or {})
        except ManifestError as error:
            raise type(error)(f"{manifest.where(entry)}: {error}") from None
    return manifest


def _read_text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))  # Any Unicode encoding, with or without BOM.
    except OSError as error:
        raise ManifestError(f"Cannot read the manifest {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ManifestError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save the file as "
            "UTF-8 ('CSV UTF-8' in a spreadsheet)."
        ) from None


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _find_header(path: str, text: str) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter. A title can hold "ID" too."""
    found = []
    for number, line in enumerate(islice(_lines(text), MAX_TITLE_LINES + 1)):
        for delimiter in ",;\t|":
            cells = line[:MAX_FIELD_LENGTH].lower().split(delimiter)
            names = {cell.strip().strip('"').strip() for cell in cells}
            if "id" in names and len(cells) > 1:
                if not names.isdisjoint(AUDIO_COLUMNS + LENGTH_COLUMNS):
                    return number, delimiter
                found.append((number, delimiter))
    if not found:
        raise ManifestError(
            f"{path}, line 1: found no header with an ID column. Start the file with a line "
            "such as ID,duration,wav,wrd."
        )
    return found[0]


def _rows(path: str, text: str, skip: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = islice(_lines(text), skip, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            if max(map(len, cells), default=0) > MAX_FIELD_LENGTH:
                raise csv.Error("field limit")
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        too_long = f"a field is over the limit of {MAX_FIELD_LENGTH} characters"
        raise ManifestError(
            f"{path}, line {line}: {too_long if 'limit' in str(error) else error}. Look for a "
            'stray quote: a field that holds " must be in quotes, with that " doubled.'
        ) from None


def _csv_entries(path: str, text: str, skip: int, delimiter: str) -> list[Entry]:
    rows = _rows(path, text, skip, delimiter)
    line, header = next(rows)
    header = [name.lower() for name in header]
    if "id" not in header:
        raise ManifestError(f"{path}, line {line}: the header's quotes hide its ID column.")
    while not header[-1]:
        header.pop()
    if (name := _repeated([name for name in header if name])) is not None:
        raise ManifestError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    width, id_column = len(header), header.index("id")
    entries = []
    for line, cells in rows:
        if not any(cells):
            continue
        if len(cells) < width or any(cells[width:]):
            raise ManifestError(
                f"{path}, line {line}: {len(cells)} fields, but the header has {width}. Give every "
                f"row each column, and put quotes around a field that holds {delimiter!r}."
            )
        if cells[id_column].lower() == "id" and [c.lower() for c in cells[:width]] == header:
            continue  # Files that were joined repeat their header.
        for cell in cells:
            if "\n" in cell and cell.rpartition("\n")[2].count(delimiter) >= width - 1:
                raise ManifestError(
                    f"{path}, line {line}: a quoted field runs on into what looks like another "
                    "row. Close the quote, or take the line break out of the field."
                )
        fields = dict(zip(header, cells, strict=False))
        fields.pop("", None)
        if not (name := fields.pop("id")):
            raise ManifestError(f"{path}, line {line}: the ID is empty. Fill it in.")
        if name.lower() in ("total", "sum") and not any(
            map(fields.get, AUDIO_COLUMNS + TEXT_COLUMNS)
        ):
            continue  # A spreadsheet's footer.
        entries.append(Entry(name, fields, line))
    return entries


def _json_entries(path: str, text: str) -> list[Entry]:
    try:
        # Objects become tuples of pairs, which keeps repeated keys and sets them apart from arrays.
        pairs = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ManifestError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno}). "
            "A manifest is one object that maps each ID to its fields."
        ) from None
    except RecursionError:
        raise ManifestError(f"{path}: nesting is over the limit of {MAX_NESTING} levels.") from None
    except ValueError:
        raise ManifestError(f"{path}: a number has too many digits.") from None
    if not isinstance(pairs, tuple):
        raise ManifestError(f"{path}, line 1: expected one object that maps each ID to its fields.")
    entries = []
    for name, value in pairs:
        try:
            if not isinstance(value, tuple):
                raise ManifestError('expected an object such as {"wav": "a.wav", "duration": 1.5}.')
            name = _plain(name, 1)
            fields = _plain(tuple((key.strip().lower(), item) for key, item in value), 2)
        except ManifestError as error:
            raise ManifestError(f"{path}, entry {name[:80]!r}: {error}") from None
        fields.pop("id", None)
        entries.append(Entry(name, fields, None))
    return entries


def _plain(value: Any, depth: int) -> Any:
    """Turn parsed JSON into dicts and lists, within the limits."""
    if isinstance(value, str) and len(value) > MAX_FIELD_LENGTH:
        raise ManifestError(f"a field is over the limit of {MAX_FIELD_LENGTH} characters.")
    if not isinstance(value, tuple | list):
        return value
    if depth > MAX_NESTING:
        raise ManifestError(f"nesting is over the limit of {MAX_NESTING} levels.")
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    fields = {key: _plain(item, depth + 1) for key, item in value}
    if len(fields) < len(value):
        name = _repeated([key for key, _ in value])
        raise ManifestError(f"two fields are called {name!r}. Rename one.")
    return fields


def _repeated(names: list[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def _parse_lengths(manifest: Manifest, column: str, comma_is_decimal: bool) -> None:
    """Make a column floats. The whole column decides what a value such as 1,234 means."""
    entries = [entry for entry in manifest.entries if column in entry.fields]
    texts = [value for entry in entries if isinstance(value := entry.fields[column], str)]
    marks = {"."}
    if any("," in text for text in texts):
        clear = [text for text in texts if not _MAYBE_THOUSANDS.fullmatch(text)]
        marks = {mark for mark in ".," if any(mark in text for text in clear)}
        if not marks and comma_is_decimal:
            marks = {","}
    for entry in entries:
        value = entry.fields[column]
        text = str(value)
        if marks != {"."} or "," in text:
            doubtful = isinstance(value, str) and _MAYBE_THOUSANDS.fullmatch(text)
            if doubtful and marks != {text[-4]}:
                raise ManifestError(
                    f"{manifest.where(entry)}: the {column} {text!r} is ambiguous, since "
                    f"{text[-4]!r} could mark decimals or thousands. Write every {column} with a "
                    "decimal point and no thousands separator."
                )
        try:
            entry.fields[column] = float(text.replace(",", "."))
        except ValueError:
            raise ManifestError(
                f"{manifest.where(entry)}: the {column} of {entry.id!r} is {text[:80]!r}, which is "
                "not a number. Give it in seconds, such as 1.25."
            ) from None


def _resolve(fields: dict[str, Any], format: str, replacements: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in ("start", "stop"):
            fields[name] = _sample_count(name, value)
        elif not isinstance(value, float):
            fields[name] = _replace(value, format, replacements, name in AUDIO_COLUMNS)


def _sample_count(name: str, value: Any) -> int | None:
    if value is None or value == "":
        return None
    text = str(value)
    if not _MAYBE_THOUSANDS.fullmatch(text) and (match := _COUNT.fullmatch(text)):
        return int(match[1])
    raise ManifestError(
        f"{name} is {text[:80]!r}. Give a whole number of samples, with no thousands separator."
    )


def _replace(value: Any, format: str, replacements: Mapping[str, Any], is_path: bool) -> Any:
    if isinstance(value, dict):
        return {key: _replace(item, format, replacements, is_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace(item, format, replacements, is_path) for item in value]
    if not isinstance(value, str):
        return value

    def fill(match: re.Match[str]) -> str:
        name = match[match.lastindex] if match.lastindex else None
        if name is None:
            return match[0][0]  # A doubled brace.
        if name in replacements:
            return str(replacements[name])
        if is_path and _VARIABLE[format].match(match[0]):
            raise MissingReplacementError(
                f"{match[0]} in {value[:200]!r} has no replacement. Give one for {name!r}."
            )
        return match[0]

    return (_PATH_VARIABLE[format] if is_path else _VARIABLE[format]).sub(fill, value)

"""Parsing manifests: tables as scripts and spreadsheets save them, JSON, and NeMo's JSON lines."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from robust_sb.corpus.entries import (
    AUDIO_COLUMNS,
    LENGTH_COLUMNS,
    MAX_FIELD_LENGTH,
    MAX_NESTING,
    MAX_TITLE_LINES,
    Entry,
    Manifest,
    first_repeated,
)
from robust_sb.corpus.errors import ManifestError

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NUMBER_OR_BLANK = re.compile(r"[\d.,]*")


def read_csv(path: str, text: str) -> Manifest:
    """One entry a row, every field as text. What is skipped goes into the notes."""
    skip, delimiter = _find_header(path, text)
    rows = _rows(path, text, skip, delimiter)
    line, spellings = next(rows)
    header = _header(path, line, spellings)
    width, id_column = len(header), header.index("id")
    unnamed = [column for column, name in enumerate(header) if not name]
    skipped: dict[str, list[int]] = defaultdict(list)
    for line, title in enumerate(islice(_lines(text), skip), 1):
        if title.replace(delimiter, "").strip():
            skipped["text above the header"].append(line)
    entries = []
    for line, cells in rows:
        if not any(cells):
            continue
        _check_row(path, line, cells, width, delimiter)
        if cells[id_column].lower() == "id" and [c.lower() for c in cells[:width]] == header:
            skipped["a repeated header"].append(line)
            continue
        fields = dict(zip(header, cells, strict=False))
        if not (name := fields.pop("id")):
            raise ManifestError(f"{path}, line {line}: the ID is empty. Fill it in.")
        if unnamed:
            del fields[""]
            if any(cells[column] for column in unnamed):
                skipped["a column that has no name"].append(line)
        if name.lower() in ("total", "sum") and _is_footer(fields):
            skipped["a row of totals"].append(line)
            continue
        entries.append(Entry(name, fields, line))
    notes = [f"{path}, {_places(lines)}: skipped {what}." for what, lines in skipped.items()]
    return Manifest(path, "csv", entries, notes, delimiter, set(spellings))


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


def _header(path: str, line: int, cells: list[str]) -> list[str]:
    header = [name.lower() for name in cells]
    if "id" not in header:
        raise ManifestError(f"{path}, line {line}: the header's quotes hide its ID column.")
    while not header[-1]:
        header.pop()
    if (name := first_repeated(filter(None, header))) is not None:
        raise ManifestError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    return header


def _check_row(path: str, line: int, cells: list[str], width: int, delimiter: str) -> None:
    if len(cells) < width or any(cells[width:]):
        raise ManifestError(
            f"{path}, line {line}: {len(cells)} fields, but the header has {width}. Give every "
            f"row each column, and put quotes around a field that holds {delimiter!r}."
        )
    for cell in cells:
        if "\n" in cell and cell.rpartition("\n")[2].count(delimiter) >= width - 1:
            raise ManifestError(
                f"{path}, line {line}: a quoted field runs on into what looks like another "
                "row. Close the quote, or take the line break out of the field."
            )


def _is_footer(fields: Mapping[str, str]) -> bool:
    """Whether this is a spreadsheet's row of totals: sums, and blanks in the other columns."""
    values = fields.values()
    return all(map(_NUMBER_OR_BLANK.fullmatch, values)) and (len(values) == 1 or not all(values))


def _places(lines: list[int]) -> str:
    more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"


def read_json(path: str, text: str) -> Manifest:
    """One entry for each key of the file's object."""
    pairs = _parse(path, text, 1, "A manifest is one object that maps each ID to its fields.")
    if not isinstance(pairs, tuple):
        raise ManifestError(f"{path}, line 1: expected one object that maps each ID to its fields.")
    entries = []
    for name, value in pairs:
        try:
            entries.append(Entry(_plain(name, 1), _fields(value), None))
        except ManifestError as error:
            raise ManifestError(f"{path}, entry {name[:80]!r}: {error}") from None
        entries[-1].fields.pop("id", None)
    spellings = {key.strip() for _, value in pairs for key, _ in value}
    return Manifest(path, "json", entries, spellings=spellings)


def read_nemo(path: str, text: str) -> Manifest:
    """One entry a line, with ``audio_filepath`` also as ``wav`` and ``offset`` also as ``start``.

    NeMo has no IDs. Without an ``id`` field, one is made of the file's stem and the line number.
    """
    entries = []
    for line, row in enumerate(text.split("\n"), 1):
        if not row.strip():
            continue
        value = _parse(path, row, line, "Each line of a NeMo manifest is one object.")
        try:
            fields = _fields(value)
            if not isinstance(fields.get("audio_filepath"), str):
                raise ManifestError("audio_filepath is missing. Give every line one.")
        except ManifestError as error:
            raise ManifestError(f"{path}, line {line}: {error}") from None
        fields.setdefault("wav", fields["audio_filepath"])
        fields["start"] = fields.get("offset")
        if fields.get("duration", 0) is None:
            del fields["duration"]
        name = fields.pop("id", f"{PurePosixPath(fields['audio_filepath']).stem}-{line}")
        entries.append(Entry(str(name), fields, line))
    return Manifest(path, "nemo", entries)


def _parse(path: str, text: str, first_line: int, remedy: str) -> Any:
    try:
        # Objects become tuples of pairs, which keeps repeated keys and sets them apart from arrays.
        return json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON ({error.msg}, column {error.colno})"
        if error.msg == "Extra data":
            cause = "a second value follows the first, as in JSON lines"
        line = first_line + error.lineno - 1
        raise ManifestError(f"{path}, line {line}: {cause}. {remedy}") from None
    except RecursionError:
        raise ManifestError(f"{path}: nesting is over the limit of {MAX_NESTING} levels.") from None
    except ValueError:
        raise ManifestError(f"{path}: a number has too many digits.") from None


def _fields(pairs: Any) -> dict[str, Any]:
    if not isinstance(pairs, tuple):
        raise ManifestError('expected an object such as {"wav": "a.wav", "duration": 1.5}.')
    return _plain(tuple((key.strip().lower(), item) for key, item in pairs), 2)


def _plain(value: object, depth: int) -> Any:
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
        name = first_repeated(key for key, _ in value)
        raise ManifestError(f"two fields are called {name!r}. Rename one.")
    return fields

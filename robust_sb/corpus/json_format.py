"""SpeechBrain's JSON, one object from IDs to fields, and NeMo's JSON lines."""

import json
from pathlib import PurePosixPath
from typing import Any

from robust_sb.corpus.entries import (
    MAX_FIELD_LENGTH,
    MAX_NESTING,
    Entry,
    Manifest,
    first_repeated,
)
from robust_sb.corpus.errors import ManifestError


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
        name = first_repeated(key for key, _ in value)
        raise ManifestError(f"two fields are called {name!r}. Rename one.")
    return fields

"""Fill in a manifest's ``$name`` and ``{name}``."""

import re
from collections.abc import Mapping
from typing import Any

from robust_sb.corpus.entries import AUDIO_COLUMNS, AUDIO_SUFFIXES, TEXT_COLUMNS, Manifest
from robust_sb.corpus.errors import MissingReplacementError

_VARIABLE = {"csv": re.compile(r"\$([\w.]+)"), "json": re.compile(r"\{\{|\}\}|\{(\w+)\}")}
# A path may also use the other format's way of writing a variable.
_PATH_VARIABLE = {
    "csv": re.compile(r"\$([\w.]+)|\$?\{(\w+)\}"),
    "json": re.compile(r"\{\{|\}\}|\$?\{(\w+)\}|\$([\w.]+)"),
}
_FOLDER_VARIABLE = re.compile(r"(\$[^\W\d][\w.]*|\{[^\W\d]\w*\})[/\\]")


def fill_variables(manifest: Manifest, replacements: Mapping[str, Any]) -> None:
    """Replace in place. An unknown name is an error in a path, and stays text anywhere else.

    A path is a value of an audio column, or one that starts like ``$name/`` and is no transcript.
    """
    if manifest.format not in _VARIABLE:
        return
    for entry in manifest.entries:
        for name, value in entry.fields.items():
            if isinstance(value, str):
                if "$" not in value and "{" not in value and "}" not in value:
                    continue
            elif not isinstance(value, dict | list):
                continue
            is_audio = name in AUDIO_COLUMNS or name.endswith(AUDIO_SUFFIXES)
            is_path = is_audio or (
                name not in TEXT_COLUMNS and bool(_FOLDER_VARIABLE.match(str(value)))
            )
            try:
                entry.fields[name] = _replace(value, manifest.format, replacements, is_path)
            except MissingReplacementError as error:
                raise MissingReplacementError(f"{manifest.where(entry)}: {error}") from None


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

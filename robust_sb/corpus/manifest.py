"""SpeechBrain's CSV and JSON manifests, read the way people and spreadsheets save them."""

import copy
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechbrain.dataio.dataset import DynamicItemDataset

from robust_sb.corpus.entries import (
    AUDIO_COLUMNS,
    AUDIO_SUFFIXES,
    LENGTH_COLUMNS,
    TEXT_COLUMNS,
    Manifest,
    read_numbers,
)
from robust_sb.corpus.errors import ManifestError, MissingReplacementError
from robust_sb.corpus.formats import read_csv, read_json, read_nemo
from robust_sb.corpus.segments import settle_segments

logger = logging.getLogger(__name__)
_VARIABLE = {"csv": re.compile(r"\$([\w.]+)"), "json": re.compile(r"\{\{|\}\}|\{(\w+)\}")}
# A path may also use the other format's way of writing a variable.
_PATH_VARIABLE = {
    "csv": re.compile(r"\$([\w.]+)|\$?\{(\w+)\}"),
    "json": re.compile(r"\{\{|\}\}|\$?\{(\w+)\}|\$([\w.]+)"),
}
_FOLDER_VARIABLE = re.compile(r"(\$[^\W\d][\w.]*|\{[^\W\d]\w*\})[/\\]")
_FORMATS = {
    r'\{"id":.*"(supervisions|recording_id|sampling_rate)":': (
        "a lhotse manifest. Write each supervision as a CSV row with ID, wav, text, and start and "
        "duration in seconds"
    ),
    r"client_id\tpath\t": (
        "a Common Voice TSV file, which has no IDs or durations. Convert it with "
        "common_voice_prepare.py from SpeechBrain's CommonVoice recipe"
    ),
    r"[^\s,;]+\s([^,;]*\.(wav|flac|sph|mp3|ark:\d+)|.*\|)\s*$": (
        "Kaldi's wav.scp. Join it with text and segments into a CSV file such as "
        "ID,duration,wav,wrd, with plain files in place of piped commands"
    ),
    r"[^\s,;]+\s+[^\s,;]+\s+[\d.]+\s+-?[\d.]+\s*$": (
        "Kaldi's segments. Join it with wav.scp and text into a CSV file such as "
        "ID,wav,begin_time,end_time,wrd"
    ),
}
_NEMO = re.compile(r'\s*\{[^{\n]*"audio_filepath"\s*:\s*"')
_HEAD = 20_000


def load_dataset(
    path: str | os.PathLike[str],
    replacements: Mapping[str, Any] | None = None,
    *,
    segment_unit: str | None = None,
) -> DynamicItemDataset:
    """Load a manifest, in place of ``DynamicItemDataset.from_csv`` or ``from_json``.

    A column goes by its name in lower case, and by its own spelling. ``duration`` and ``length``
    become floats. ``start`` and ``stop`` become integers if they count samples, ``Seconds`` if they
    are times, and None where blank. Other CSV columns stay text.

    A byte-order mark, UTF-16, CRLF, semicolons, tabs, bars, decimal commas and blank rows read like
    the clean file. Title rows, a repeated header, a row of totals and a column with no name are
    skipped and logged. A number such as ``1,234`` that its column does not settle, a row with too
    many or too few fields, a stray quote and an encoding that is not Unicode are refused. So are a
    field of over 131,072 characters, over 16 levels of JSON, and over 100 lines above the header.

    Arguments
    ---------
    path : str or Path
        A CSV file with an ``ID`` column, a JSON object that maps IDs to their fields, or NeMo's
        JSON lines.
    replacements : dict
        Values for ``$name`` in CSV and ``{name}`` in JSON. An unknown name is an error in a path
        and plain text anywhere else.
    segment_unit : "samples" or "seconds", optional
        The unit of ``start``, ``stop`` and ``end``. By default their values tell.

    Raises
    ------
    ManifestError
        With the file, the line and the cause.
    """
    manifest = read_manifest(path, replacements, segment_unit=segment_unit)
    data: dict[str, dict[str, Any]] = {}
    for entry in manifest.entries:
        if entry.id in data:
            raise ManifestError(
                f"{manifest.where(entry)}: duplicate ID {entry.id!r}. Give each utterance its own."
            )
        data[entry.id] = entry.fields
    for note in manifest.notes:
        logger.warning("%s", note)
    return _with_own_spellings(data, manifest.spellings)


def _with_own_spellings(data: dict[str, dict[str, Any]], names: set[str]) -> DynamicItemDataset:
    """Let a pipeline take each column as the file spells it, as it can with SpeechBrain's loader.

    The usual columns get no second key, so that ``Wav`` gives the same entries as ``wav``.
    """
    others = sorted(name for name in names if name != name.lower() != "id")
    usual = [
        name for name in others if name.lower() in AUDIO_COLUMNS + TEXT_COLUMNS + LENGTH_COLUMNS
    ]
    for name in others:
        if name not in usual:
            for fields in data.values():
                if name.lower() in fields:
                    fields[name] = fields[name.lower()]
    dataset = DynamicItemDataset(data)
    for name in usual:
        if name.lower() in dataset.data[dataset.data_ids[0]]:
            dataset.add_dynamic_item(copy.copy, takes=name.lower(), provides=name)
    return dataset


def read_manifest(
    path: str | os.PathLike[str],
    replacements: Mapping[str, Any] | None = None,
    *,
    segment_unit: str | None = None,
) -> Manifest:
    """Read what ``load_dataset`` reads, but keep line numbers and entries with a repeated ID."""
    name = os.fspath(path)
    manifest = _parse(name, _read_text(name))
    if not manifest.entries:
        raise ManifestError(f"{name} lists no utterances.")
    for column in LENGTH_COLUMNS:
        entries = [entry for entry in manifest.entries if column in entry.fields]
        lengths = read_numbers(manifest, entries, column, "Give it in seconds, such as 1.25.")
        for entry, length in zip(entries, lengths, strict=True):
            entry.fields[column] = length
    settle_segments(manifest, "seconds" if manifest.format == "nemo" else segment_unit)
    fill_variables(manifest, replacements or {})
    return manifest


def _parse(path: str, text: str) -> Manifest:
    if not text or text.isspace():
        raise ManifestError(f"{path} is empty.")
    if is_nemo(text):
        return read_nemo(path, text)
    suffix = Path(path).suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".csv", ".tsv") and re.match(r"\s*[{\[]", text))
    try:
        return read_json(path, text) if is_json else read_csv(path, text)
    except ManifestError:
        if format := name_format(text):
            raise ManifestError(f"{path} looks like {format}.") from None
        raise


def _read_text(path: str) -> str:
    if path.endswith(".gz"):
        raise ManifestError(f"{path} is compressed, as lhotse's manifests are. Unpack it first.")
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


def _replace(value: object, format: str, replacements: Mapping[str, Any], is_path: bool) -> Any:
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


def is_nemo(text: str) -> bool:
    """Whether ``text`` starts with an object that itself has NeMo's ``audio_filepath``."""
    return bool(_NEMO.match(text[:_HEAD]))


def name_format(text: str) -> str | None:
    """What a file that we could not read seems to be, and how to convert it."""
    line = text[:_HEAD].lstrip().partition("\n")[0]
    return next((name for pattern, name in _FORMATS.items() if re.match(pattern, line)), None)

"""The recordings that files, folders and manifests name."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from robust_sb.corpus.entries import AUDIO_COLUMNS, TEXT_COLUMNS
from robust_sb.corpus.manifest import read_manifest
from robust_sb.corpus.sources import Source, audio_source
from robust_sb.shipping.reading import has_audio

logger = logging.getLogger(__name__)

MANIFESTS = (".csv", ".tsv", ".json", ".jsonl")
# A damaged file with such a name gets an error. Any other is taken if it holds audio.
AUDIO = ".wav .flac .mp3 .ogg .opus .sph .aif .aiff .m4a .aac .wma .amr .webm .mp4 .mkv .mov .avi"


class TranscribeError(ValueError):
    """The model or the audio was not named in a way that can be used. The message says why."""


class Recording(NamedTuple):
    """One utterance to transcribe. A manifest's entry has an ``id``, as it may share its file."""

    path: str
    source: Source
    id: str | None = None
    reference: str | None = None
    channel: int | None = None


def recordings_in(
    audio: Iterable[str | os.PathLike[str]], replacements: Mapping[str, Any]
) -> list[Recording]:
    """Each file once, and each entry of each manifest."""
    found: dict[object, Recording] = {}
    for name in (os.fspath(each) for each in audio):
        if name.lower().endswith(MANIFESTS) and not os.path.isdir(name):
            found |= dict(enumerate(_entries(name, replacements), len(found)))
            continue
        for path in _files_under(name) if os.path.isdir(name) else [name]:
            found.setdefault(os.path.abspath(path), Recording(path, path))
    return list(found.values())


def _files_under(folder: str) -> list[str]:
    paths: list[str] = []
    others: Counter[str] = Counter()
    seen = set()
    for parent, folders, names in os.walk(folder, True, lambda e: paths.append(e.filename), True):
        if os.path.realpath(parent) in seen:  # A link has led back.
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        others.update("hidden" for name in folders + names if name[0] == ".")
        folders[:] = sorted(name for name in folders if name[0] != ".")
        for path in (os.path.join(parent, name) for name in names if name[0] != "."):
            if (suffix := Path(path).suffix.lower()) in AUDIO.split() or has_audio(path):
                paths.append(path)
            else:
                others[suffix or "with no suffix"] += 1
    if not paths:
        raise TranscribeError(f"{folder} holds no audio file, such as .wav, .flac or .mp3.")
    if others:
        counts = ", ".join(f"{count} {kind}" for kind, count in others.most_common())
        logger.warning("Left out of %s, as hidden or as no audio: %s.", ascii(folder), counts)
    return sorted(paths)


def _entries(path: str, replacements: Mapping[str, Any]) -> Iterator[Recording]:
    folder = os.path.dirname(path) or "."
    manifest = read_manifest(path, {"data_root": folder, "data_folder": folder, **replacements})
    for entry in manifest.entries:
        fields = entry.fields
        if (key := next((name for name in AUDIO_COLUMNS if name in fields), None)) is None:
            raise TranscribeError(
                f"{manifest.where(entry)} has no field {' or '.join(AUDIO_COLUMNS)}. Give the "
                "audio's column one of these names."
            )
        if isinstance(name := fields[key], str) and not os.path.exists(name):
            fields[key] = own if os.path.exists(own := os.path.join(folder, name)) else name
        source = audio_source(fields, key)
        file = source.get("file", source.get("files")) if isinstance(source, Mapping) else source
        text = next((str(fields[n]) for n in TEXT_COLUMNS if fields.get(n) is not None), None)
        file = file[0] if isinstance(file, list) and file else file
        yield Recording(str(file), source, entry.id, text)

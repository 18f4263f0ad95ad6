"""The recordings that files, folders and manifests name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from robust_sb.corpus.entries import AUDIO_COLUMNS
from robust_sb.corpus.manifest import read_manifest
from robust_sb.corpus.sources import Source, audio_source
from robust_sb.transcribing.errors import TranscribeError

MANIFESTS = (".csv", ".tsv", ".json", ".jsonl")
# libsndfile cannot read the last few. They are listed so that they get an error, not silence.
AUDIO = ".wav .flac .mp3 .ogg .oga .opus .sph .aif .aiff .au .caf .w64 .m4a .aac .wma .webm .amr"


class Recording(NamedTuple):
    """One utterance to transcribe. A manifest's entry has an ``id``, as it may share its file."""

    path: str
    source: Source
    id: str | None = None


def recordings_in(
    audio: Iterable[str | os.PathLike[str]], replacements: Mapping[str, Any]
) -> list[Recording]:
    """Each file once, and each entry of each manifest."""
    found: list[Recording] = []
    seen: set[str] = set()
    for name in (os.fspath(each) for each in audio):
        if name.lower().endswith(MANIFESTS) and not os.path.isdir(name):
            found += _entries(name, replacements)
            continue
        for path in _files_under(name) if os.path.isdir(name) else [name]:
            if os.path.abspath(path) not in seen:
                seen.add(os.path.abspath(path))
                found.append(Recording(path, path))
    return found


def _files_under(folder: str) -> list[str]:
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        names = [n for n in names if n[0] != "." and Path(n).suffix.lower() in AUDIO.split()]
        paths += [os.path.join(parent, name) for name in names]
    if not paths:
        raise TranscribeError(f"{folder} holds no audio file, such as .wav, .flac or .mp3.")
    return sorted(paths)


def _entries(path: str, replacements: Mapping[str, Any]) -> Iterator[Recording]:
    folder = os.path.dirname(path) or "."
    manifest = read_manifest(path, {"data_root": folder, "data_folder": folder, **replacements})
    for entry in manifest.entries:
        key = next((name for name in AUDIO_COLUMNS if name in entry.fields), None)
        if key is None:
            raise TranscribeError(
                f"{manifest.where(entry)} has no field {' or '.join(AUDIO_COLUMNS)}. Give the "
                "audio's column one of these names."
            )
        source = audio_source(entry.fields, key)
        file = source.get("file", source.get("files")) if isinstance(source, Mapping) else source
        yield Recording(str(file[0] if isinstance(file, list) and file else file), source, entry.id)

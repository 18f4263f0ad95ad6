"""The recordings that files, folders and manifests name, read whole or in overlapping windows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.corpus.audio import AudioError, bad_samples, load_audio
from robust_sb.corpus.decoding import open_audio
from robust_sb.corpus.entries import AUDIO_COLUMNS
from robust_sb.corpus.manifest import read_manifest
from robust_sb.corpus.sources import Segment, Source, audio_source

MANIFESTS = (".csv", ".tsv", ".json", ".jsonl")
# libsndfile cannot read the last few. They are listed so that they get an error, not silence.
AUDIO = ".wav .flac .mp3 .ogg .oga .opus .sph .aif .aiff .au .caf .w64 .m4a .aac .wma .webm .amr"
LONGEST_PASS = 30  # Seconds. This is Whisper's window, and more than most models are trained on.
_PAUSE = 0.2  # Seconds over which the loudness is taken.


class TranscribeError(ValueError):
    """The model or the audio was not named in a way that can be used. The message says why."""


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


class Clip(NamedTuple):
    """Samples, of which those from ``start`` to ``stop`` are its own. The rest is context."""

    samples: Tensor
    start: int
    stop: int


def whole(source: Source, rate: int) -> Clip:
    """A recording that is short enough for one pass."""
    samples = load_audio(source, rate)
    if fault := bad_samples(samples):
        raise AudioError(f"In its audio, {fault}. Repair the file.")
    return Clip(samples, 0, len(samples))


def windows(source: Source, rate: int, longest: float, context: float) -> Iterator[Clip]:
    """Clips of up to ``longest`` seconds, with up to ``context`` seconds on each side."""
    segment = Segment.of(source)
    with open_audio(segment.files[0]) as file:
        first, last = segment.span(file)
        own_rate, end = file.sample_rate, first + file.promised(first, last)
    seam, margin = first, round(context * own_rate)
    while seam < end:
        start = max(first, seam - margin)
        stop = min(end, start + int(longest * own_rate))
        part = {"files": segment.files, "start": start, "stop": stop, "channel": segment.channel}
        samples, scale = whole(part, rate).samples, rate / own_rate
        begin = round((seam - start) * scale)
        if stop == end or len(samples) < (stop - start) * scale - 1:  # A header may promise more.
            yield Clip(samples, begin, len(samples))
            return
        after = round(context * rate)
        cut = _quietest(samples, rate, len(samples) // 2, len(samples) - after)
        yield Clip(samples[: cut + after], begin, cut)
        seam = start + round(cut / scale)


def _quietest(samples: Tensor, rate: int, low: int, high: int) -> int:
    """The middle of the quietest stretch from ``low`` to ``high``. Of equal ones, the last."""
    size, step = round(_PAUSE * rate), max(rate // 100, 1)
    loudness = samples[low:high].unfold(0, size, step).var(1)
    return low + (len(loudness) - 1 - int(torch.argmin(loudness.flip(0)))) * step + size // 2

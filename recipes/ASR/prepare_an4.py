"""Writes manifests for the AN4 database, and downloads it if need be.

AN4 was recorded and transcribed at Carnegie Mellon University, under a BSD-style licence:
https://github.com/cmusphinx/an4
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from data import Clip, write_manifests
from download import find_or_download

# As in "<s> GO </s> (an253-fash-b)". The test split has no sentence marks.
LINE = re.compile(r"\s*(?:<s>)?(.*?)(?:</s>)?\s*\(([^()\s]+)\)\s*")


def prepare(hparams: Mapping[str, Any]) -> None:
    """Keep the official test split. Every tenth training speaker, in name order, validates."""
    root = find_or_download(find_an4, Path(hparams["data_folder"]), hparams["data_url"])
    clips = list(_read(root, "train"))
    held_out = sorted({clip.speaker for clip in clips})[5::10]
    splits = {
        "train": [clip for clip in clips if clip.speaker not in held_out],
        "valid": [clip for clip in clips if clip.speaker in held_out],
        "test": list(_read(root, "test")),
    }
    write_manifests(hparams, splits)


def find_an4(folder: Path) -> Path | None:
    """The folder that holds ``wav`` and ``etc``: ``folder`` itself, or one inside it."""
    places = [folder, *sorted(folder.glob("*"))]
    return next((p for p in places if (p / "etc" / "an4_train.transcription").is_file()), None)


def _read(root: Path, split: str) -> Iterator[Clip]:
    recordings = {path.stem: path for path in (root / "wav").rglob("*.wav")}
    listing = root / "etc" / f"an4_{split}.transcription"
    for line in filter(str.strip, listing.read_text(encoding="utf-8-sig").splitlines()):
        match = LINE.fullmatch(line)
        if not match or match[2] not in recordings:
            raise ValueError(
                f"{listing}: {line[:80]!r} names no .wav file under {root / 'wav'}. Unpack AN4 "
                "again, or give an empty --data_folder to download it."
            )
        path = recordings[match[2]]
        yield Clip(path, path.parent.name, " ".join(match[1].split()))

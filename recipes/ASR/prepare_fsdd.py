"""Writes manifests for the Free Spoken Digit Dataset, and downloads it if need be.

The dataset was recorded and labelled by its contributors and is licensed CC BY-SA 4.0:
https://github.com/Jakobovski/free-spoken-digit-dataset
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data import SPLITS, Clip, write_manifests
from download import find_or_download

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CLIP = re.compile(r"(\d)_([^\W_]+)_(\d+)\.wav")


def prepare(hparams: Mapping[str, Any]) -> None:
    """Split by take: 0-4 is the official test set, 5-9 validates and the rest trains."""
    folder = find_or_download(find_recordings, Path(hparams["data_folder"]), hparams["data_url"])
    splits: dict[str, list[Clip]] = {split: [] for split in SPLITS}
    for path in sorted(folder.iterdir()):
        if match := CLIP.fullmatch(path.name):
            digit, speaker, take = match.groups()
            split = "test" if int(take) < 5 else "valid" if int(take) < 10 else "train"
            splits[split].append(Clip(path, speaker, WORDS[int(digit)]))
    write_manifests(hparams, splits)


def find_recordings(folder: Path) -> Path | None:
    """The folder of clips: ``folder`` itself, or a ``recordings`` up to two levels below it."""
    for place in [folder, folder / "recordings", *sorted(folder.glob("*/recordings"))]:
        if any(CLIP.fullmatch(path.name) for path in place.glob("*.wav")):
            return place
    return None

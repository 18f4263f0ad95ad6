"""Writes manifests for the Free Spoken Digit Dataset, and downloads it if need be.

The dataset was recorded and labelled by its contributors and is licensed CC BY-SA 4.0:
https://github.com/Jakobovski/free-spoken-digit-dataset
"""

import csv
import logging
import re
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import soundfile
from tqdm import tqdm

logger = logging.getLogger(__name__)

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CLIP = re.compile(r"(\d)_([^\W_]+)_(\d+)\.wav")


def prepare(hparams: Mapping[str, Any]) -> None:
    """Split by take: 0-4 is the official test set, 5-9 validates and the rest trains."""
    folder = Path(hparams["data_folder"])
    recordings = find_recordings(folder) or download(hparams["data_url"], folder)
    rows: dict[str, list[list[Any]]] = {"train": [], "valid": [], "test": []}
    for path in sorted(recordings.resolve().iterdir()):
        if match := CLIP.fullmatch(path.name):
            digit, speaker, take = match.groups()
            split = "test" if int(take) < 5 else "valid" if int(take) < 10 else "train"
            duration = soundfile.info(path).duration
            rows[split].append([path.stem, duration, path, speaker, WORDS[int(digit)]])
    for split, clips in rows.items():
        if not clips:
            raise ValueError(f"{recordings} has no clips for the {split} split. Is it complete?")
        with open(hparams[f"{split}_csv"], "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["ID", "duration", "wav", "spk_id", "wrd"], *clips])


def find_recordings(folder: Path) -> Path | None:
    """The folder of clips: ``folder`` itself, or a ``recordings`` up to two levels below it."""
    for place in [folder, folder / "recordings", *sorted(folder.glob("*/recordings"))]:
        if any(CLIP.fullmatch(path.name) for path in place.glob("*.wav")):
            return place
    return None


def download(url: str, folder: Path) -> Path:
    """Unpack the clips of a zip archive to ``folder/recordings``, all of them or none."""
    logger.info("%s holds no FSDD recordings. Downloading %s", folder, url)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        archive, clips = Path(scratch, "fsdd.zip"), Path(scratch, "clips")
        clips.mkdir()
        try:
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                tqdm.wrapattr(response, "read", desc="FSDD") as source,
                open(archive, "wb") as target,
            ):
                shutil.copyfileobj(source, target)
            with zipfile.ZipFile(archive) as zipped:
                for member in map(PurePosixPath, zipped.namelist()):
                    if member.parent.name == "recordings" and CLIP.fullmatch(member.name):
                        (clips / member.name).write_bytes(zipped.read(str(member)))
            if not any(clips.iterdir()):
                raise zipfile.BadZipFile("it holds no recordings")
        except (OSError, zipfile.BadZipFile) as error:
            raise RuntimeError(
                f"Could not get FSDD from {url}: {error}. Fetch it yourself, and pass the folder "
                "that holds recordings/ as --data_folder."
            ) from error
        return clips.replace(folder / "recordings")

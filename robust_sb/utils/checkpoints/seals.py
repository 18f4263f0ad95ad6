"""Tell a damaged checkpoint from a whole one, and from one that its owner has rewritten.

A seal is two files. ``SEAL.json`` gives each file's size and is written last. One of the files that
it lists is ``CHECKSUMS.json``, which the first release did not write. They lie in a ``record``
folder inside the private one, where ``PLAN.json`` first lists the files to come.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from speechbrain.utils.checkpoints import PARAMFILE_EXT

SEAL = "SEAL.json"
CHECKSUMS = "CHECKSUMS.json"
PLAN = "PLAN.json"
_BLOCK = 1 << 20


class Verdict(NamedTuple):
    """Why a checkpoint cannot be used, or else the files that only loading them can judge."""

    fault: str | None = None
    doubtful: tuple[Path, ...] = ()


def plan(record: Path, names: Iterable[str]) -> None:
    """Note that a checkpoint with these files is about to be written."""
    record.mkdir(parents=True, exist_ok=True)
    (record / PLAN).write_text(json.dumps(dict.fromkeys(names, -1)), encoding="utf-8")


def seal(folder: Path, record: Path) -> None:
    """Accept the checkpoint in ``folder`` as it is now, and wait until it is on the disk.

    Without the wait, a power cut could take this checkpoint after the one before it was deleted.
    """
    files = {name: folder / name for name in _files(folder)}
    checksums = {name: checksum(file) for name, file in files.items()}
    files[CHECKSUMS] = record / CHECKSUMS
    files[CHECKSUMS].write_text(json.dumps(checksums), encoding="utf-8")
    sizes = {name: file.stat().st_size for name, file in files.items()}
    (record / SEAL).write_text(json.dumps(sizes), encoding="utf-8")
    for path in [*files.values(), record / SEAL]:
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
    if os.name == "posix":  # A file's name is in its folder, and the folder's in its parent.
        for path in {*(file.parent for file in files.values()), folder.parent, record.parent}:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def examine(folder: Path, record: Path) -> Verdict:
    """Judge the files that are there. This reads all of them.

    A file that differs from its seal, or has none, is judged by itself: torch saves zip archives,
    which have checksums inside.
    """
    is_sealed = (record / SEAL).exists()
    try:
        sizes = _read(record / (SEAL if is_sealed else PLAN))
        checksums = _read(record / CHECKSUMS) if is_sealed else {}
    except (ValueError, TypeError):
        if record == folder:
            return Verdict(f"{SEAL} or {CHECKSUMS} is unreadable")
        sizes, checksums = {}, {}
    if not is_sealed and not all((folder / name).exists() for name in sizes):
        return Verdict("it was cut short")
    doubtful = []
    for name in _files(folder):
        file, size = folder / name, sizes.get(name)
        is_same_size = size == file.stat().st_size
        if size is None and file.suffix != PARAMFILE_EXT:
            continue
        if is_same_size and checksums.get(name) == checksum(file):
            continue
        with open(file, "rb") as stream:
            head = stream.read(512)
        is_archive, is_blank = head.startswith(b"PK\x03\x04"), not any(head)
        if not _is_whole_archive(file) if is_archive else is_blank and (size or 0) > 0:
            return Verdict(f"{name} does not hold what was saved")
        if not is_archive and (is_blank or name in checksums or not (is_same_size or size is None)):
            doubtful.append(file)
    return Verdict(None, tuple(doubtful))


def removed(folder: Path, record: Path) -> list[str]:
    """The files that were sealed into an undamaged checkpoint and are gone."""
    try:
        sealed = _read(record / SEAL)
    except (ValueError, TypeError):
        return []
    return [name for name in sealed if name != CHECKSUMS and not (folder / name).exists()]


def checksum(path: Path) -> int:
    """The CRC-32 of a file."""
    value = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value


def _files(folder: Path) -> Iterator[str]:
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if file.is_file() and name not in (SEAL, CHECKSUMS):
            yield name


def _read(path: Path) -> dict[str, int]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums.
            return not any(item.CRC for item in archive.infolist()) or archive.testzip() is None
    except zipfile.BadZipFile:
        return False

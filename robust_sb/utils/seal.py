"""The record with which a checkpoint's folder shows that it still holds what was saved.

``SEAL.json`` gives each file's size and is written last. One of the files that it lists is
``CHECKSUMS.json``, which the first release did not write.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import yaml
from speechbrain.utils.checkpoints import METAFNAME

SEAL = "SEAL.json"
CHECKSUMS = "CHECKSUMS.json"
_BLOCK = 1 << 20


def seal(folder: str | Path) -> None:
    """Accept the checkpoint in ``folder`` as it is now, and wait until it is on the disk.

    Without the wait, a power cut could take this checkpoint after the one before it was deleted.
    """
    folder = Path(folder)
    checksums = {name: _checksum(folder / name) for name in _files(folder)}
    (folder / CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
    sizes = {name: (folder / name).stat().st_size for name in [*checksums, CHECKSUMS]}
    (folder / SEAL).write_text(json.dumps(sizes), encoding="utf-8")
    for name in [*sizes, SEAL]:
        with open(folder / name, "rb+") as file:
            os.fsync(file.fileno())


def damage(folder: Path) -> str | None:
    """Say what is wrong with the files that are there. This reads all of them."""
    try:
        meta = yaml.load((folder / METAFNAME).read_bytes(), yaml.BaseLoader)
    except (FileNotFoundError, yaml.YAMLError):
        meta = None
    if not isinstance(meta, dict) or "unixtime" not in meta:
        return f"{METAFNAME} is missing or cut short"
    if not (folder / SEAL).exists():
        # Keys are written in sorted order, so metadata that has "unixtime" has not lost "sealed".
        return f"it was cut short, or has lost its {SEAL}" if "sealed" in meta else None
    try:
        sizes = _read(folder / SEAL)
        checksums = _read(folder / CHECKSUMS) if (folder / CHECKSUMS).exists() else {}
    except (ValueError, TypeError):
        return f"{SEAL} or {CHECKSUMS} is unreadable"
    for name, size in sizes.items():
        file = folder / name
        if not file.is_file():
            continue
        if file.stat().st_size != size:
            return f"{name} has {file.stat().st_size} bytes and was saved with {size}"
        if not (_checksum(file) == checksums[name] if name in checksums else _looks_whole(file)):
            return f"{name} does not hold what was saved"
    return None


def removed(folder: Path) -> list[str]:
    """The files that were sealed into an undamaged checkpoint and are gone."""
    sealed = _read(folder / SEAL) if (folder / SEAL).exists() else {}
    return [name for name in sealed if not (folder / name).exists()]


def _files(folder: Path) -> Iterator[str]:
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if file.is_file() and name not in (SEAL, CHECKSUMS):
            yield name


def _read(path: Path) -> dict[str, int]:
    return dict(json.loads(path.read_bytes()))


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _looks_whole(path: Path) -> bool:
    """Judge a file with no checksum. torch saves zip archives, which have checksums inside."""
    with open(path, "rb") as file:
        head = file.read(512)
    if not head.startswith(b"PK\x03\x04"):
        return any(head) or not head
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False

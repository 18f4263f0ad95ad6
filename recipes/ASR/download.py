"""Fetches a corpus that is not on the disk yet."""

import logging
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

logger = logging.getLogger(__name__)


def find_or_download(find: Callable[[Path], Path | None], folder: Path, url: str) -> Path:
    """What ``find`` finds in ``folder``. Failing that, it is put there from a zip, whole or not."""
    if found := find(folder):
        return found
    logger.info("%s does not hold the corpus. Downloading %s", folder, url)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        archive, unpacked = Path(scratch, "corpus.zip"), Path(scratch, "corpus")
        try:
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                tqdm.wrapattr(response, "read", desc="Download", disable=None) as source,
                open(archive, "wb") as target,
            ):
                shutil.copyfileobj(source, target)
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(unpacked)
            if not (found := find(unpacked)):
                raise zipfile.BadZipFile("the corpus is not in it")
            return found.rename(folder / found.name)
        except (OSError, zipfile.BadZipFile) as error:
            raise RuntimeError(
                f"Could not get the corpus from {url}: {error}. Fetch and unpack it yourself, and "
                "pass its folder as --data_folder."
            ) from error

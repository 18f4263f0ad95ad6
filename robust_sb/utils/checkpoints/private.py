"""The checkpoint before validation, which lies where a recipe's checkpointer does not look.

``<checkpoints_dir>/.robust_sb/fit-<number>/`` holds a ``<name>.state`` file for each recoverable, a
``changes-<rank>.pickle`` for each process, ``epoch.json`` and a seal. It exists from an epoch's
last batch to the end of its validation.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from speechbrain.utils import checkpoints as stock

from robust_sb.utils.checkpoints.seals import SEAL, examine, removed, seal

PRIVATE = ".robust_sb"
_ABOUT = "epoch.json"
_FAILURE = "failure.txt"
_STATE = ".state"


def private_folder(checkpointer: stock.Checkpointer) -> Path:
    """The hidden folder, beside a recipe's checkpoints, that holds our own files."""
    return Path(checkpointer.checkpoints_dir) / PRIVATE


def remove(folder: Path) -> None:
    """Delete a folder within the private one, and that one too if it is then empty."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        next(path for path in (folder, *folder.parents) if path.name == PRIVATE).rmdir()


class PrivateCheckpoint:
    """The checkpoint before validation of a script's ``number``-th ``fit``, counted from 0."""

    def __init__(self, checkpointer: stock.Checkpointer, number: int) -> None:
        self.checkpointer, self.number = checkpointer, number

    @classmethod
    def all_of(cls, checkpointer: stock.Checkpointer) -> "list[PrivateCheckpoint]":
        """The private checkpoints in the checkpointer's folder, complete or not."""
        folders = private_folder(checkpointer).glob("fit-*")
        return [cls(checkpointer, int(folder.name.removeprefix("fit-"))) for folder in folders]

    @property
    def path(self) -> Path:
        return private_folder(self.checkpointer) / f"fit-{self.number}"

    def changes(self, rank: int) -> Path:
        """The file for what a process holds outside the recoverables."""
        return self.path / f"changes-{rank}.pickle"

    def save_recoverables(self, subfolder: str = "") -> None:
        """Save each recoverable by its own hook. Every process must call this."""
        folder = self.path / subfolder
        folder.mkdir(parents=True, exist_ok=True)
        for name, part in self.checkpointer.recoverables.items():
            save = self.checkpointer.custom_save_hooks.get(name)
            save = save or stock.get_default_hook(part, stock.DEFAULT_SAVE_HOOKS)
            if save is None:
                raise TypeError(f"the checkpointer has no hook that saves {name}")
            save(part, folder / f"{name}{_STATE}")

    def load_recoverables(self, subfolder: str = "") -> dict[str, Path]:
        """Load each recoverable as at the end of an epoch, and return the files by name."""
        folder = self.path / subfolder
        files = {file.stem: file for file in folder.glob(f"*{_STATE}")}
        checkpoint = stock.Checkpoint(folder, {"end-of-epoch": True}, files)
        stock.Checkpointer.load_checkpoint(self.checkpointer, checkpoint)
        return files

    def finish(
        self, epoch: int, settings: Mapping[str, Any], after: str | None, time: float
    ) -> None:
        """Describe and seal the saved files. ``after`` names the recipe's newest checkpoint."""
        about = {"epoch": epoch, "settings": dict(settings), "after": after, "time": time}
        (self.path / _ABOUT).write_text(json.dumps(about), encoding="utf-8")
        seal(self.path, self.path)

    def about(self) -> dict[str, Any] | None:
        """The arguments that ``finish`` stored, or ``None`` if the checkpoint is incomplete."""
        with suppress(OSError, ValueError):
            if (self.path / SEAL).exists():
                return json.loads((self.path / _ABOUT).read_bytes())
        return None

    def damage(self) -> str | None:
        """What is wrong with the files, if anything. Nobody edits them, so a change is damage."""
        fault, doubtful = examine(self.path, self.path)
        changed = [*removed(self.path, self.path), *(file.name for file in doubtful)]
        return fault or next((f"{name} does not hold what was saved" for name in changed), None)

    @property
    def failure(self) -> str | None:
        """The error that ended the validation after this checkpoint, if any."""
        file = self.path / _FAILURE
        return file.read_text(encoding="utf-8", errors="replace") if file.exists() else None

    @failure.setter
    def failure(self, error: str) -> None:
        with suppress(OSError):
            (self.path / _FAILURE).write_text(error, encoding="utf-8", errors="replace")

    def take(self, checkpoint: stock.Checkpoint) -> None:
        """Move a checkpoint of the recipe's format here, to be finished."""
        remove(self.path)
        self.path.parent.mkdir(exist_ok=True)
        checkpoint.path.rename(self.path)
        (self.path / stock.METAFNAME).unlink()
        for name, file in checkpoint.paramfiles.items():
            (self.path / file.name).rename(self.path / f"{name}{_STATE}")

    def remove(self) -> bool:
        """Delete the checkpoint, and return whether there was one."""
        was_there = self.path.exists()
        remove(self.path)
        return was_there

"""A checkpointer that never loads a damaged checkpoint, and never starts afresh beside one."""

import copy
import logging
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints as stock
from speechbrain.utils.distributed import ddp_barrier, ddp_broadcast, if_main_process

from robust_sb.compat.upstream import check_names
from robust_sb.utils.seal import SEAL, damage, removed, seal

__all__ = ["RUN", "SEAL", "SETTINGS", "CheckpointError", "Checkpointer", "seal"]

logger = logging.getLogger(__name__)

RUN = "run-id"
SETTINGS = "run-settings"


class CheckpointError(RuntimeError):
    """A folder holds earlier work from which the run cannot go on."""


class Checkpointer(stock.Checkpointer):
    """SpeechBrain's ``Checkpointer``, which skips checkpoints that are damaged.

    Stock writes a checkpoint's metadata first, so a half-written one looks like the newest. This
    class finishes each with its files' sizes and checksums. One that does not match them, or has
    lost a module's weights, is named in the log and left on disk. A process reads a checkpoint for
    this once, and again only if it changes. Stock's own checkpoints load as before.

    Attributes
    ----------
    settings : mapping or None
        Saved as ``meta[SETTINGS]`` of every checkpoint. ``meta[RUN]`` is shared by the checkpoints
        of one run, across restarts.

    Example
    -------
    >>> checkpointer = Checkpointer(getfixture("tmp_path"), {"model": torch.nn.Linear(2, 2)})
    >>> whole, cut = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    >>> _ = cut.paramfiles["model"].write_bytes(b"")
    >>> checkpointer.recover_if_possible().path == whole.path
    True
    """

    # Stock instances are given this class after their __init__, so nothing here is set by one.
    settings: Mapping[str, Any] | None = None
    _reported: frozenset[Path] = frozenset()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_names(stock.Checkpointer)
        super().__init__(*args, **kwargs)

    def save_checkpoint(self, meta: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Save as stock does, then seal the checkpoint."""
        meta = {**(meta or {}), "sealed": True}
        if if_main_process():
            meta[RUN] = self._run
        if self.settings is not None:
            meta[SETTINGS] = dict(self.settings)
        checkpoint = super().save_checkpoint(meta, *args, **kwargs)
        ddp_barrier()  # Other processes may write files of their own.
        if checkpoint is not None:
            seal(checkpoint.path)
        folder = ddp_broadcast(checkpoint and checkpoint.path)
        self._verdicts[folder] = _stamp(folder), None
        return checkpoint

    def save_and_keep_only(self, *args: Any, **kwargs: Any) -> None:
        """As stock, whose default list of keys grows with each call and slows every later one."""
        if len(args) < 6:
            kwargs["importance_keys"] = list(kwargs.get("importance_keys", ()))
        super().save_and_keep_only(*args, **kwargs)

    def find_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """As stock, but raise ``CheckpointError`` if there are checkpoints and all are damaged.

        ``None`` would tell the caller that the folder is free for a new run.
        """
        checkpoint = super().find_checkpoint(*args, **kwargs)
        if checkpoint is None and (faults := self._faults()) and all(faults.values()):
            listed = "".join(f"\n  {folder.name}: {fault}" for folder, fault in faults.items())
            raise CheckpointError(
                f"{self.checkpoints_dir} holds earlier work, but no checkpoint that is whole:"
                f"{listed}\nRestore one from a backup. To train from the start, use another output "
                "folder or move these away. If you changed one on purpose, accept it with "
                "robust_sb.utils.checkpoints.seal(folder)."
            )
        return checkpoint

    def load_checkpoint(self, checkpoint: Any) -> None:
        """As stock, but raise ``CheckpointError`` before loading one that lacks a needed file."""
        lost = self._lost(checkpoint.path)
        if lost and not self.allow_partial_load:
            raise CheckpointError(
                f"{checkpoint.path} was saved with {', '.join(lost)}, which is gone. Put it back "
                "to go on with this run. The weights are whole, and --test_only tests them without "
                "an optimiser. To train from the start, use another output folder."
            )
        super().load_checkpoint(checkpoint)

    def list_checkpoints(self) -> list[Any]:
        """As stock, which would parse every checkpoint's metadata several times for each save."""
        folders = self._list_checkpoint_dirs()
        for folder in self._parsed.keys() - set(folders):
            del self._parsed[folder]
        for folder in folders:
            stamp = self._verdicts[folder][0]
            if folder not in self._parsed or self._parsed[folder][0] != stamp:
                self._parsed[folder] = stamp, self._construct_checkpoint_objects([folder])[0]
        return [copy.deepcopy(self._parsed[folder][1]) for folder in folders]

    def _list_checkpoint_dirs(self) -> list[Path]:
        faults = self._faults()
        for folder, fault in faults.items():
            if fault and folder not in self._reported:
                logger.warning("Skipping %s: %s. It is left on disk.", folder, fault)
                self._reported |= {folder}
        return [folder for folder, fault in faults.items() if not fault]

    def _faults(self) -> dict[Path, str | None]:
        """Each checkpoint's folder, and why it cannot be used."""
        faults = {}
        for folder in sorted(self.checkpoints_dir.glob(f"{stock.CKPT_PREFIX}*")):
            if not (stamp := _stamp(folder)):
                continue
            if folder not in self._verdicts or self._verdicts[folder][0] != stamp:
                self._verdicts[folder] = stamp, damage(folder)
            faults[folder] = self._verdicts[folder][1] or self._lost_weights(folder)
        for folder in self._verdicts.keys() - faults.keys():
            del self._verdicts[folder]
        return faults

    @cached_property
    def _run(self) -> str | None:
        """The run's ID. One that was begun without an ID stays so, as its export has none."""
        earlier = super().find_checkpoint()
        return earlier.meta.get(RUN) if earlier else uuid.uuid4().hex

    @cached_property
    def _verdicts(self) -> dict[Path, tuple[list[Any], str | None]]:
        return {}

    @cached_property
    def _parsed(self) -> dict[Path, tuple[list[Any], Any]]:
        return {}

    def _lost(self, folder: Path) -> dict[str, Any]:
        """The files that were removed from a checkpoint, each with the object that needs it."""
        needed = {name + stock.PARAMFILE_EXT: part for name, part in self.recoverables.items()}
        return {name: needed[name] for name in removed(folder) if name in needed}

    def _lost_weights(self, folder: Path) -> str | None:
        lost = [name for name, p in self._lost(folder).items() if isinstance(p, torch.nn.Module)]
        return f"{', '.join(lost)} is gone" if lost and not self.allow_partial_load else None


def _stamp(folder: Path) -> list[Any]:
    """What changes when a file in ``folder`` does. It is empty if there are no files."""
    stats = {file: file.stat() for file in sorted(folder.rglob("*")) if file.is_file()}
    return [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]

"""A checkpointer that never loads a damaged checkpoint, and never starts afresh beside one."""

import copy
import json
import logging
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from speechbrain.utils import checkpoints as stock
from speechbrain.utils.distributed import ddp_barrier, ddp_broadcast, if_main_process

from robust_sb.compat import stored
from robust_sb.compat.upstream import check_names
from robust_sb.core.diagnosis import brief
from robust_sb.core.ranks import world_size
from robust_sb.core.snapshot import held_by, preserved
from robust_sb.utils.checkpoints import seals
from robust_sb.utils.checkpoints.private import PrivateCheckpoint, private_folder, remove
from robust_sb.utils.checkpoints.seals import SEAL, seal

logger = logging.getLogger(__name__)

SETTINGS = "run-settings"
RUN = "run-id"


class CheckpointError(RuntimeError):
    """A folder holds earlier work from which the run cannot go on."""


class Checkpointer(stock.Checkpointer):
    """SpeechBrain's ``Checkpointer``, which skips checkpoints that are damaged.

    Stock writes a checkpoint's metadata first, so a half-written one looks like the newest. This
    class seals each: it notes the files' sizes and checksums in ``<checkpoints_dir>/.robust_sb``.
    One that is damaged, or has lost a module's weights, is named in the log and left on disk. One
    that you have rewritten is used, and so are stock's own. A process reads a checkpoint for damage
    once, and again only if it changes.

    Attributes
    ----------
    settings : mapping or None
        Saved as ``meta[SETTINGS]`` of every checkpoint. ``meta[RUN]`` is shared by the checkpoints
        of one run, across restarts.
    is_invisible : bool
        Set by ``robust-sb run``, which leaves only the files that ``python`` does. The metadata is
        then the recipe's own, and the seals last until ``fit`` ends.

    Example
    -------
    >>> import torch
    >>> checkpointer = Checkpointer(getfixture("tmp_path"), {"model": torch.nn.Linear(2, 2)})
    >>> whole, cut = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    >>> _ = cut.paramfiles["model"].write_bytes(b"")
    >>> checkpointer.recover_if_possible().path == whole.path
    True
    """

    # Stock instances are given this class after their __init__, so nothing here is set by one.
    settings: Mapping[str, Any] | None = None
    is_invisible = False
    _reported: frozenset[Path] = frozenset()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_names(stock.Checkpointer)
        super().__init__(*args, **kwargs)

    def save_checkpoint(self, meta: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Save as stock does, then seal the checkpoint and delete the private one."""
        meta = dict(meta or {})
        if not self.is_invisible:
            meta |= {RUN: self._run if if_main_process() else None}
            meta |= {} if self.settings is None else {SETTINGS: dict(self.settings)}
        if world_size() > 1:  # One process cannot try again by itself.
            self._remove_private()
        before = self._folders()
        try:
            checkpoint = super().save_checkpoint(meta, *args, **kwargs)
        except (OSError, RuntimeError):  # How Python and torch report a full disk.
            if not self._remove_private():
                raise
            for folder in set(self._folders()) - set(before):
                shutil.rmtree(folder)
            checkpoint = super().save_checkpoint(meta, *args, **kwargs)
        ddp_barrier()  # Other processes may write files of their own.
        if checkpoint is not None:
            if (record := self._record(checkpoint.path)).exists():
                with suppress(OSError):  # The checkpoint is whole without it.
                    seal(checkpoint.path, record)
            self._remove_private()
            self._remove_records(keep=[self._record(folder) for folder in self._folders()])
        folder = ddp_broadcast(checkpoint and checkpoint.path)
        self._verdicts[folder] = _stamp(folder), seals.Verdict()
        return checkpoint

    def save_and_keep_only(self, *args: Any, **kwargs: Any) -> None:
        """As stock, whose default list of keys grows with each call and slows every later one."""
        if len(args) < 6 and not self.is_invisible:  # Those keys also decide what python keeps.
            kwargs["importance_keys"] = list(kwargs.get("importance_keys", ()))
        super().save_and_keep_only(*args, **kwargs)

    def find_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """As stock, but raise ``CheckpointError`` if there are checkpoints and all are damaged.

        ``None`` would tell the caller that the folder is free for a new run.
        """
        checkpoint = super().find_checkpoint(*args, **kwargs)
        if checkpoint is None and (faults := self._faults()) and all(faults.values()):
            private = filter(None, (saved.about() for saved in PrivateCheckpoint.all_of(self)))
            if any(about["after"] is None for about in private):
                return None  # The recipe's first checkpoint was cut short, and ours is older.
            listed = "".join(f"\n  {folder.name}: {fault}" for folder, fault in faults.items())
            raise CheckpointError(
                f"{self.checkpoints_dir} holds earlier work, but no checkpoint that is whole:"
                f"{listed}\nRestore one from a backup. To train from the start, use another output "
                "folder or move these away."
            )
        return checkpoint

    def load_checkpoint(self, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """As stock, but raise ``CheckpointError`` before loading one that lacks a needed file."""
        if lost := self._lost(Path(checkpoint.path)):
            raise CheckpointError(
                f"{checkpoint.path} was saved with {', '.join(lost)}, which is gone. Put it back "
                "to go on with this run. The weights are whole, and --test_only tests them without "
                "an optimiser. To train from the start, use another output folder."
            )
        super().load_checkpoint(checkpoint, *args, **kwargs)

    def list_checkpoints(self) -> list[Any]:
        """As stock, but cached: stock parses every checkpoint's metadata several times a save."""
        return [copy.deepcopy(self._checkpoint_in(f)) for f in self._list_checkpoint_dirs()]

    def settings_of(self, checkpoint: Any) -> Mapping[str, Any] | None:
        """The ``settings`` with which ``checkpoint`` was saved, if they are known."""
        with suppress(OSError, ValueError):
            return json.loads((self._record(checkpoint.path) / f"{SETTINGS}.json").read_bytes())
        return checkpoint.meta.get(SETTINGS)

    def end_fit(self) -> None:
        """Forget the settings, and if invisible the seals, which only a resume needs."""
        self.settings = None
        if self.is_invisible:
            self._remove_records(keep=[])

    def _save_checkpoint_metafile(self, fpath: Path, *args: Any, **kwargs: Any) -> Any:
        """Also list the files to come. Stock writes this one first, so a cut save looks whole."""
        meta = super()._save_checkpoint_metafile(fpath, *args, **kwargs)
        if self.settings is not None or not self.is_invisible:
            record = self._record(fpath.parent)
            with suppress(OSError):
                seals.plan(record, (name + stock.PARAMFILE_EXT for name in self.recoverables))
                (record / f"{SETTINGS}.json").write_text(json.dumps(self.settings), "utf-8")
        return meta

    def _record(self, folder: Path) -> Path:
        """The folder of a checkpoint's seal. Its name follows the metadata, as names get reused."""
        if stored.is_sealed_inside(folder) or not (folder / stock.METAFNAME).exists():
            return folder
        return private_folder(self) / f"seal-{seals.checksum(folder / stock.METAFNAME):08x}"

    def _remove_records(self, keep: list[Path]) -> None:
        if if_main_process():
            for record in set(private_folder(self).glob("seal-*")) - set(keep):
                remove(record)

    def _remove_private(self) -> bool:
        saved = PrivateCheckpoint.all_of(self) if if_main_process() else []
        return sum(checkpoint.remove() for checkpoint in saved) > 0

    def _folders(self) -> list[Path]:
        """Stock's checkpoints, and folders that have such a name and have lost their metadata."""
        folders = sorted(self.checkpoints_dir.glob(f"{stock.CKPT_PREFIX}*"))
        name = f"{stock.CKPT_PREFIX}+"
        return [f for f in folders if f.name.startswith(name) or (f / stock.METAFNAME).exists()]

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
        for folder in self._folders():
            if not (stamp := _stamp(folder)):
                continue
            if folder not in self._verdicts or self._verdicts[folder][0] != stamp:
                self._verdicts[folder] = stamp, self._examine(folder)
            self._verdicts[folder] = stamp, self._try_loading(self._verdicts[folder][1])
            faults[folder] = self._verdicts[folder][1].fault or self._lost_weights(folder)
        for folder in self._verdicts.keys() - faults.keys():
            del self._verdicts[folder]
            self._parsed.pop(folder, None)
        # Under python nothing is sealed, so only an older checkpoint shows what a save left out.
        needed, seen = self._needed().keys(), set[str]()
        for folder in sorted((f for f in faults if not faults[f]), key=self._time_of):
            names = {file.name for file, *_ in self._verdicts[folder][0]}
            is_sealed = (self._record(folder) / SEAL).exists
            if (gone := sorted(seen - names)) and not is_sealed():
                faults[folder] = f"it was cut short before {', '.join(gone)}"
            seen |= names & needed
        return faults

    def _time_of(self, folder: Path) -> float:
        return self._checkpoint_in(folder).meta["unixtime"]

    def _checkpoint_in(self, folder: Path) -> Any:
        stamp = self._verdicts[folder][0]
        if folder not in self._parsed or self._parsed[folder][0] != stamp:
            self._parsed[folder] = stamp, self._construct_checkpoint_objects([folder])[0]
        return self._parsed[folder][1]

    def _examine(self, folder: Path) -> seals.Verdict:
        try:
            meta = yaml.load((folder / stock.METAFNAME).read_bytes(), yaml.BaseLoader)
        except (FileNotFoundError, yaml.YAMLError):
            meta = None
        if not isinstance(meta, dict) or "unixtime" not in meta:
            return seals.Verdict(f"{stock.METAFNAME} is missing or cut short")
        if stored.has_lost_its_seal(folder, meta):
            return seals.Verdict(f"it was cut short, or has lost its {SEAL}")
        if self._needed() and not any(folder.glob(f"*{stock.PARAMFILE_EXT}")):
            return seals.Verdict(f"it was cut short before {', '.join(self._needed())}")
        return seals.examine(folder, self._record(folder))

    def _try_loading(self, verdict: seals.Verdict) -> seals.Verdict:
        """Judge each doubtful file whose recoverable is there, and can be put back afterwards."""
        files = [file for file in verdict.doubtful if held_by(self.recoverables.get(file.stem))]
        for file in files:
            part = self.recoverables[file.stem]
            load = self.custom_load_hooks.get(file.stem)
            load = load or stock.get_default_hook(part, stock.DEFAULT_LOAD_HOOKS)
            try:
                with preserved(part):
                    load(part, file, True)
            except Exception as error:
                return seals.Verdict(f"{file.name} cannot be loaded ({brief(error)})")
        return verdict._replace(doubtful=tuple(set(verdict.doubtful) - set(files)))

    @cached_property
    def _run(self) -> str | None:
        """The run's ID. A run that began without one gets none, so as to match its export."""
        earlier = stock.Checkpointer.find_checkpoint(self)
        return earlier.meta.get(RUN) if earlier else uuid.uuid4().hex

    @cached_property
    def _verdicts(self) -> dict[Path, tuple[list[Any], seals.Verdict]]:
        return {}

    @cached_property
    def _parsed(self) -> dict[Path, tuple[list[Any], Any]]:
        return {}

    def _needed(self) -> dict[str, Any]:
        """The files without which stock refuses a checkpoint, each with its recoverable."""
        return {
            name + stock.PARAMFILE_EXT: part
            for name, part in self.recoverables.items()
            if not (self.allow_partial_load or self.optional_recoverables.get(name))
            and "dataloader" not in name
        }

    def _lost(self, folder: Path) -> dict[str, Any]:
        """The needed files that were sealed into a checkpoint and are gone."""
        gone = seals.removed(folder, self._record(folder))
        return {name: part for name, part in self._needed().items() if name in gone}

    def _lost_weights(self, folder: Path) -> str | None:
        lost = [name for name, p in self._lost(folder).items() if isinstance(p, torch.nn.Module)]
        return f"{', '.join(lost)} is gone" if lost else None


def _stamp(folder: Path) -> list[Any]:
    """Each file's size and time of change, by which to notice that ``folder`` has changed."""
    stats = {file: file.stat() for file in sorted(folder.rglob("*")) if file.is_file()}
    return [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]

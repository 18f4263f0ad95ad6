"""A checkpointer that never loads a checkpoint which was only partly written."""

import json
import logging
from pathlib import Path
from typing import Any

import yaml
from speechbrain.utils import checkpoints as stock
from speechbrain.utils.distributed import ddp_barrier

logger = logging.getLogger(__name__)

SEAL = "SEAL.json"


class Checkpointer(stock.Checkpointer):
    """SpeechBrain's ``Checkpointer``, which skips checkpoints that a kill has cut short.

    Stock writes a checkpoint's metadata first, so a half-written one looks like the newest. This
    class finishes each with a list of its files and their sizes. One that does not match its list
    is named in the log and left on disk. Stock's own checkpoints have no list and load as before.

    Example
    -------
    >>> import torch
    >>> checkpointer = Checkpointer(getfixture("tmp_path"), {"model": torch.nn.Linear(2, 2)})
    >>> whole, cut = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    >>> _ = cut.paramfiles["model"].write_bytes(b"")
    >>> checkpointer.recover_if_possible().path == whole.path
    True
    """

    _reported: frozenset[Path] = frozenset()

    def save_checkpoint(self, meta: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Save as stock does, then seal the checkpoint."""
        checkpoint = super().save_checkpoint({**(meta or {}), "sealed": True}, *args, **kwargs)
        ddp_barrier()  # Other processes may write files of their own.
        if checkpoint is not None:
            sizes = {file.name: file.stat().st_size for file in checkpoint.path.iterdir()}
            sizes.pop(SEAL, None)
            (checkpoint.path / SEAL).write_text(json.dumps(sizes), encoding="utf-8")
        ddp_barrier()
        return checkpoint

    def save_and_keep_only(self, *args: Any, **kwargs: Any) -> None:
        """As stock, whose default list of keys grows with each call and slows every later one."""
        if len(args) < 6:
            kwargs["importance_keys"] = list(kwargs.get("importance_keys", ()))
        super().save_and_keep_only(*args, **kwargs)

    def _list_checkpoint_dirs(self) -> list[Path]:
        folders = super()._list_checkpoint_dirs()
        cut = {folder for folder in folders if not _is_whole(folder)}
        for folder in sorted(cut - self._reported):
            logger.warning("Skipping %s, which was cut short. It can be deleted.", folder)
        self._reported |= cut
        return [folder for folder in folders if folder not in cut]


def _is_whole(folder: Path) -> bool:
    try:
        if (folder / SEAL).exists():
            sizes = json.loads((folder / SEAL).read_bytes())
            return all((folder / name).stat().st_size == size for name, size in sizes.items())
        meta = yaml.load((folder / stock.METAFNAME).read_bytes(), yaml.BaseLoader)
    except (FileNotFoundError, ValueError, yaml.YAMLError):
        return False
    # Keys are written in sorted order, so metadata that has lost "sealed" has lost "unixtime" too.
    return isinstance(meta, dict) and "unixtime" in meta and "sealed" not in meta

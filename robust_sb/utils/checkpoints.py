"""A checkpointer that never loads a damaged checkpoint, and never starts afresh beside one."""

import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

from speechbrain.utils import checkpoints as stock
from speechbrain.utils.distributed import if_main_process

from robust_sb.compat.upstream import check_names
from robust_sb.utils.seal import SEAL, seal
from robust_sb.utils.verifying import SETTINGS, CheckpointError, VerifyingCheckpointer

__all__ = ["RUN", "SEAL", "SETTINGS", "CheckpointError", "Checkpointer", "seal"]

RUN = "run-id"


class Checkpointer(VerifyingCheckpointer):
    """SpeechBrain's ``Checkpointer``, which skips checkpoints that are damaged.

    Stock writes a checkpoint's metadata first, so a half-written one looks like the newest. This
    class finishes each with its files' sizes and checksums. One that is damaged, or has lost a
    module's weights, is named in the log and left on disk. One that you have rewritten is used, and
    so are stock's own.

    Attributes
    ----------
    settings : mapping or None
        Saved as ``meta[SETTINGS]`` of every checkpoint. ``meta[RUN]`` is shared by the checkpoints
        of one run, across restarts.

    Example
    -------
    >>> import torch
    >>> checkpointer = Checkpointer(getfixture("tmp_path"), {"model": torch.nn.Linear(2, 2)})
    >>> whole, cut = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    >>> _ = cut.paramfiles["model"].write_bytes(b"")
    >>> checkpointer.recover_if_possible().path == whole.path
    True
    """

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
        return super().save_checkpoint(meta, *args, **kwargs)

    def save_and_keep_only(self, *args: Any, **kwargs: Any) -> None:
        """As stock, whose default list of keys grows with each call and slows every later one."""
        if len(args) < 6:
            kwargs["importance_keys"] = list(kwargs.get("importance_keys", ()))
        super().save_and_keep_only(*args, **kwargs)

    def _record(self, folder: Path) -> Path:
        return folder

    def _seal(self, folder: Path) -> None:
        seal(folder)

    @cached_property
    def _run(self) -> str | None:
        """The run's ID. A run that began without one gets none, so as to match its export."""
        earlier = stock.Checkpointer.find_checkpoint(self)
        return earlier.meta.get(RUN) if earlier else uuid.uuid4().hex

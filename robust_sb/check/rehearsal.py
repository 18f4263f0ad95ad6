"""Bring a Brain to where its batches can run, with no effect on its checkpoints."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from speechbrain import Brain
from speechbrain.utils.checkpoints import Checkpointer

from robust_sb.swap.plan import hparams_of

_SEARCH_INTERVAL = re.compile(r"(valid|search|eval).*_interval")
_WRAPPING = ("distributed_launch", "data_parallel_backend", "compile", "jit")


def search_in_every_epoch(brain: Brain) -> None:
    """Set each search interval to 1, since many recipes decode only in every tenth epoch."""
    hparams = hparams_of(brain)
    for key, value in hparams.items():
        if _SEARCH_INTERVAL.fullmatch(key) and isinstance(value, int):
            hparams[key] = 1


@contextmanager
def without_checkpoints(brain: Any) -> Iterator[None]:
    """Within this, the Brain wraps no module, and its checkpointers have an empty folder."""
    held = [brain.checkpointer, *hparams_of(brain).values()]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as patches:
        for name in _WRAPPING:
            patches.enter_context(patch.object(brain, name, False, create=True))
        for checkpointer in (part for part in held if isinstance(part, Checkpointer)):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            patches.enter_context(patch.object(checkpointer, "checkpoints_dir", folder))
        yield

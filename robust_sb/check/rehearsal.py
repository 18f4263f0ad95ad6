"""Bring a Brain to where its batches can run, with no effect on its files or on other processes."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from speechbrain import Brain
from speechbrain.utils.checkpoints import Checkpointer

from robust_sb.swap.plan import hparams_of

_SEARCH_INTERVAL = re.compile(r"(valid|search|eval).*_interval")
_WRAPPING = ("distributed_launch", "data_parallel_backend", "compile", "jit")


def search_in_every_epoch(brain: Brain) -> None:
    """Many recipes decode their validation set only in every tenth epoch."""
    hparams = hparams_of(brain)
    for key, value in hparams.items():
        if _SEARCH_INTERVAL.fullmatch(key) and isinstance(value, int):
            hparams[key] = 1


@contextmanager
def started(brain: Any) -> Iterator[None]:
    """Within this, the Brain has run ``on_fit_start``, and checkpoints go to a temporary folder."""
    names = (*_WRAPPING, "checkpointer")
    before = {name: getattr(brain, name, None) for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        vars(brain).update(dict.fromkeys(_WRAPPING, False), nonfinite_count=0)
        if brain.checkpointer is not None:
            brain.checkpointer = Checkpointer(scratch, dict(brain.checkpointer.recoverables))
        try:
            brain.on_fit_start()
            yield
        finally:
            vars(brain).update(before)

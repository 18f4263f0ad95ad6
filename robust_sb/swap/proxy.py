"""Run a stock ``forward`` with some of its children replaced, for one call.

This is how frames reach a nested layer without restating SpeechBrain's code and without storing
them anywhere, which would give wrong gradients under activation checkpointing.
"""

from functools import partial
from types import FunctionType
from typing import Any


class Proxy:
    """Stands in for ``module`` as ``self``, except for the attributes given as keywords."""

    def __init__(self, module: Any, /, **replaced: Any) -> None:
        object.__setattr__(self, "_target", module)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(self._target), name, None)
        if isinstance(method, FunctionType):  # Helper methods must see the replacements too.
            return partial(method, self)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

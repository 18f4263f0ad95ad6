"""Names and submodules that are imported when they are first used."""

import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any


def lazy(module: str, homes: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``module``. ``homes`` maps modules under ``robust_sb`` to their names.

    A package's own modules are found too, as SpeechBrain's are.
    """
    table = {name: home for home, names in (homes or {}).items() for name in names.split()}

    def find(name: str) -> Any:
        is_package = "__path__" in vars(sys.modules[module])
        if name not in table and not (
            is_package and name[0] != "_" and find_spec(f"{module}.{name}")
        ):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from robust_sb.compat.upstream import explaining_imports

        with explaining_imports():
            if name not in table:
                return importlib.import_module(f"{module}.{name}")
            value = getattr(importlib.import_module(f"robust_sb.{table[name]}"), name)
        setattr(sys.modules[module], name, value)
        return value

    return find

"""Finds every robust class, so that ``convert`` knows them all with no list to keep."""

import importlib
import pkgutil
import sys

# The packages that mirror SpeechBrain's and need nothing optional.
MIRRORED = ("augment", "decoders", "inference", "lobes", "nnet", "processing")
# Ours that need an optional library. A model can hold its classes only once it has been imported.
OPTIONAL: dict[str, str] = {}


def load() -> None:
    """Import each module of the mirrored packages, which registers its classes."""
    for name in MIRRORED:
        package = importlib.import_module(f"robust_sb.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def load_optional() -> None:
    """Register the classes for those optional libraries that the program uses."""
    for library, ours in OPTIONAL.items():
        if library in sys.modules:
            importlib.import_module(ours)

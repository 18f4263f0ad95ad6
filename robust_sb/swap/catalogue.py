"""Finds every robust class, so that ``convert`` knows them all with no list to keep."""

import importlib
import pkgutil

# The packages that mirror SpeechBrain's and need nothing optional.
MIRRORED = ("augment", "decoders", "inference", "lobes", "nnet", "processing")


def load() -> None:
    """Import each module of the mirrored packages, which registers its classes."""
    for name in MIRRORED:
        package = importlib.import_module(f"robust_sb.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)

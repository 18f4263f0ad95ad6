"""Finds every robust class, so that ``convert`` knows them all with no list to keep."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

# The packages that mirror SpeechBrain's. What needs an optional library is in OPTIONAL instead.
MIRRORED = ("augment", "decoders", "inference", "lobes", "nnet", "processing")
# SpeechBrain's wrappers of transformers, each with its module.
PRETRAINED = {
    "Wav2Vec2": "wav2vec2",
    "WavLM": "wavlm",
    "HuBERT": "hubert",
    "WeightedSSLModel": "weighted_ssl",
    "Whisper": "whisper",
}
# Ours by the module that they build on. A model can hold its classes only once it is imported.
OPTIONAL = {
    f"speechbrain.{package}.{module}": f"robust_sb.{package}.{module}"
    for package in ("integrations.huggingface", "lobes.models.huggingface_transformers")
    for module in PRETRAINED.values()
} | {
    f"transformers.models.{family}.modeling_{family}": "robust_sb.integrations.huggingface.bare"
    for family in ("wav2vec2", "wavlm", "hubert")
}
OPTIONAL["torchaudio.models"] = "robust_sb.integrations.torchaudio_models"


def load() -> None:
    """Import each module of the mirrored packages, which registers its classes."""
    for name in MIRRORED:
        package = importlib.import_module(f"robust_sb.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name not in OPTIONAL.values():
                importlib.import_module(module.name)


def load_optional() -> None:
    """Register the classes for those optional libraries that the program uses."""
    for library, ours in OPTIONAL.items():
        if library in sys.modules:
            importlib.import_module(ours)


def pretrained_exports(package: str) -> Callable[[str], type]:
    """A ``__getattr__`` for ``package`` that imports a ``PRETRAINED`` class when it is named."""

    def find(name: str) -> type:
        if name not in PRETRAINED:
            raise AttributeError(
                f"{package} has no {name}. Its classes are {', '.join(PRETRAINED)}."
            )
        return getattr(importlib.import_module(f"{package}.{PRETRAINED[name]}"), name)

    return find

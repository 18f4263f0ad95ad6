"""What it takes to open the data that earlier releases stored, by the commit of each format.

Each entry has a test in tests/compat/test_released.py that fails without it. Programs get no such
help: CHANGELOG.md says what to change in them.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

# The modules that pickles name, and where their classes are now.
PICKLED_MODULES = {
    "robust_sb.silence": "robust_sb.swap.silence",  # 55eb854
    "robust_sb.swap.notices": "robust_sb.ragged.notices",  # dd15f82
    "robust_sb.swap.generating": "robust_sb.audit.pretrained",  # 5100f57, as are the rest
    "robust_sb.swap.pretrained": "robust_sb.audit.pretrained",
    "robust_sb.utils.seal": "robust_sb.utils.checkpoints.seals",
    "robust_sb.utils.verifying": "speechbrain.utils.checkpoints",  # `run` makes it ours again.
}


def install_pickled_modules() -> None:
    """Let pickle find those modules. It imports ``robust_sb`` before it looks for one."""

    def find(home: str, name: str) -> Any:
        if name.startswith("__"):  # Tools that go through sys.modules ask for __file__.
            raise AttributeError(name)
        return getattr(importlib.import_module(home), name.removeprefix("Verifying"))

    for old, new in PICKLED_MODULES.items():
        vars(sys.modules.setdefault(old, ModuleType(old)))["__getattr__"] = partial(find, new)


def upgrade_layer(layer: Any, make_notices: Callable[[set[str]], Any]) -> None:
    """55eb854: an unpickled layer has the topics that it has warned of, and no site."""
    if "_said" in vars(layer):
        vars(layer).pop("_forward_arguments", None)
        layer._configure(layer.fallback, layer.length_aware)
        path = "" if layer._path == type(layer).__name__ else layer._path
        layer._place(path, make_notices(vars(layer).pop("_said")))


def pickled_length_aware(state: Mapping[str, Any]) -> bool | None:
    """55eb854 and dd15f82: a layer that records no choice was told True or False, never unset."""
    return state["length_aware"] if "_site" in state else None


def upgraded_brain(state: dict[str, Any]) -> dict[str, Any]:
    """dd15f82: our attributes in a pickled Brain have no prefix."""
    if not isinstance(state.get("_convert_again"), partial):
        return state
    names = {"_carries_lengths", "_convert_again"}
    return {f"_robust_sb{key}" if key in names else key: value for key, value in state.items()}


def epoch_before_validation(meta: Mapping[str, Any]) -> int | None:
    """dd15f82: our checkpoint before validation lies among the recipe's, and names its epoch."""
    return meta.get("trained-epoch")


def is_sealed_inside(checkpoint: Path) -> bool:
    """All three: a checkpoint may hold its own seal."""
    return (checkpoint / "SEAL.json").exists()


def has_lost_its_seal(checkpoint: Path, meta: Mapping[str, Any]) -> bool:
    """All three: the metadata of such a checkpoint says so, and its seal was written last."""
    return "sealed" in meta and not is_sealed_inside(checkpoint)

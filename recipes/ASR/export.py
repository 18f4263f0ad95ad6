"""Writes a trained model to a folder that SpeechBrain's ``from_hparams`` loads."""

import io
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hyperpyyaml import resolve_references
from ruamel.yaml import YAML
from speechbrain.utils.checkpoints import DEFAULT_SAVE_HOOKS, get_default_hook

TEMPLATES = Path(__file__).parent / "inference"
KEPT = (
    "sample_rate",
    "blank_index",
    "compute_features",
    "normalize",
    "CNN",
    "Transformer",
    "ctc_lin",
    "seq_lin",
    "model",
    "test_search",
)


def export(hparams: Mapping[str, Any], hparams_file: str, overrides: str) -> None:
    """Save the weights, the tokenizer and the YAML's layers, with no path or training setting."""
    folder = Path(hparams["pretrained_folder"])
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hparams["tokenizer_file"], folder / "tokenizer.ckpt")
    for name in ("model", "normalize"):
        get_default_hook(hparams[name], DEFAULT_SAVE_HOOKS)(hparams[name], folder / f"{name}.ckpt")

    yaml, layers = YAML(), io.StringIO()
    with open(hparams_file, encoding="utf-8") as file:
        resolved = yaml.load(resolve_references(file, overrides))
    yaml.dump({key: _uncommented(resolved[key]) for key in KEPT if key in resolved}, layers)
    template = TEMPLATES / ("joint.yaml" if "seq_lin" in hparams else "ctc.yaml")
    text = f"{layers.getvalue()}\n{template.read_text(encoding='utf-8')}"
    (folder / "hyperparams.yaml").write_text(text, encoding="utf-8")


def _uncommented(node: Any) -> Any:
    """Drop a node's comments, which the parser attaches to the entry before them."""
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _uncommented(child)
        if hasattr(node, "ca"):
            node.ca.items.clear()
    return node

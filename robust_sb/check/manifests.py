"""Find the manifests that a recipe's YAML names."""

import os
import re

from robust_sb.check.hparams import Hparams
from robust_sb.check.result import CheckError

_SPLIT = re.compile(r"(^|_)(train|valid|validation|dev|test|eval)\d*(_|$)", re.IGNORECASE)
# Recipes name their logs, results and augmentation sounds after the splits too.
_OTHER = re.compile(r"log|wer|cer|out|result|pred|stat|noise|rir|reverb", re.IGNORECASE)
_SUFFIXES = (".csv", ".json", ".jsonl")


def own_manifests(hparams: Hparams) -> tuple[list[str], list[str]]:
    """Those of the training, validation and test splits, and notes on what was and was not read."""
    paths: dict[str, None] = {}
    unfilled: set[str] = set()
    for key in filter(_SPLIT.search, hparams):
        if any(map(_OTHER.fullmatch, key.split("_"))) or hparams.is_object(key):
            continue
        value = hparams.value(key)
        unfilled |= hparams.placeholders(key)
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list) else [value]:
            if isinstance(item, str) and item.lower().endswith(_SUFFIXES):
                paths[item] = None
    found = list(filter(os.path.isfile, paths))
    gaps = []
    if missing := [path for path in paths if path not in found]:
        gaps.append(
            f"There is no {', '.join(missing)}. If the recipe writes its manifests, "
            f"`robust-sb run --dry-run train.py {hparams.path}` has it do so."
        )
    if unfilled:
        flags = ", ".join(f"--{key}" for key in sorted(unfilled))
        gaps.append(f"The YAML's splits depend on a !PLACEHOLDER. Pass {flags}.")
    if not found:
        cause = " ".join(gaps) or f"{hparams.path} has no key such as train_csv."
        raise CheckError(f"No manifest was found. {cause} Or name one with --manifest.")
    return found, [f"The manifests are the YAML's own: {', '.join(found)}.", *gaps]

"""Import paths of earlier releases, which programs, YAML files and pickles still name."""

import importlib
import sys

MOVED = {
    "conversion": "swap.conversion",
    "dataio.audio": "corpus.audio",
    "dataio.declared": "corpus.declared",
    "dataio.extremes": "check.extremes",
    "dataio.filtering": "corpus.filtering",
    "dataio.manifest": "corpus.manifest",
    "decoders.dead_ends": "core.dead_ends",
    "diagnosis": "core.diagnosis",
    "dry_run": "check.preflight",
    "errors": "core.errors",
    "following": "swap.following",
    "layer": "swap.layer",
    "lengths": "core.lengths",
    "lobes.models.transformer._encoder_layer": "swap.encoder",
    "min_length": "check.min_length",
    "nnet._convolution": "swap.convolution",
    "padding": "core.padding",
    "proxy": "swap.proxy",
    "silence": "swap.silence",
    "snapshot": "core.snapshot",
    "swap.notices": "ragged.notices",
    "training": "running.resuming",
    "upstream": "compat.upstream",
}


def install() -> None:
    """Make each old path under ``robust_sb`` another name for the module that it became."""
    for old, new in MOVED.items():
        module = sys.modules[f"robust_sb.{old}"] = importlib.import_module(f"robust_sb.{new}")
        package, _, name = f"robust_sb.{old}".rpartition(".")
        setattr(importlib.import_module(package), name, module)

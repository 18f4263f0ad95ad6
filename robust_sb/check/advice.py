"""Work out the YAML lines that lower a pipeline's minimum length."""

import pydoc
import re

from robust_sb.check.hparams import Hparams
from robust_sb.check.pipeline import Pipeline
from robust_sb.check.result import YamlChange
from robust_sb.swap.conversion import REGISTRY, convert, plan_conversion


def yaml_changes(
    hparams: Hparams, pipeline: Pipeline, min_samples: int, layer: str | None
) -> tuple[list[YamlChange], int]:
    """The changes, and the minimum measured after them. This converts ``pipeline`` in place.

    The key that sets the minimum is converted and the pipeline measured again, until that no longer
    helps. So only the lines that matter are named.
    """
    keys: list[str] = []
    useful = 0
    while layer is not None and (key := layer.partition(".")[0]) not in keys:
        module = pipeline.root.get_submodule(key)
        if not plan_conversion(module).changed:
            break
        convert(module)
        keys.append(key)
        now, layer = pipeline.minimum()
        if now < min_samples:
            min_samples, useful = now, len(keys)
    changes = [_change(hparams, pipeline, key) for key in keys[:useful]]
    return sorted(changes, key=lambda change: (change.line is None, change.line)), min_samples


def _change(hparams: Hparams, pipeline: Pipeline, key: str) -> YamlChange:
    tag = hparams.tag(key)
    ours = tag.replace("!new:speechbrain.", "!new:robust_sb.", 1)
    if ours != tag and key not in hparams.overridden:
        replacement = pydoc.locate(ours.removeprefix("!new:"))
        converted = type(pipeline.root.get_submodule(key))
        if replacement is converted and converted in REGISTRY.values():
            start = hparams.line(key)
            for number, line in enumerate(hparams.text.split("\n")[start:], start + 1):
                if re.match(f"[^#]*{re.escape(tag)}", line):
                    return YamlChange(number, line, line.replace(tag, ours, 1))
    return YamlChange(None, None, f"__robust_{key}: !apply:robust_sb.convert [!ref <{key}>]")

"""The check from start to end: measure the model, then go through the manifests."""

import os
import pydoc
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sentencepiece

from robust_sb.check.data import DataCheck
from robust_sb.check.hparams import Hparams
from robust_sb.check.pipeline import FrameRate, Pipeline, find_keys, left_out, stated_rate
from robust_sb.check.report import CheckError, Finding, ModelError, Result, YamlChange
from robust_sb.core.context import muted
from robust_sb.corpus.errors import shorten
from robust_sb.swap.conversion import REGISTRY, convert, plan_conversion
from robust_sb.swap.policy import USUAL_RATE

_SPLIT = re.compile(r"(^|_)(train|valid|validation|dev|test|eval)\d*(_|$)", re.IGNORECASE)
# Recipes name their logs, results and augmentation sounds after the splits too.
_OTHER = re.compile(r"log|wer|cer|out|result|pred|stat|noise|rir|reverb", re.IGNORECASE)
_SUFFIXES = (".csv", ".json", ".jsonl")


def run_check(
    hparams: Hparams,
    manifests: Sequence[str],
    keys: Sequence[str] | None,
    tokenizer: str | None,
    replacements: Mapping[str, str],
    **options: Any,
) -> Result:
    """Check ``manifests`` against the modules under ``keys``, or under the usual keys if None.

    With no manifest, it takes the YAML's own.
    ``tokenizer`` is ``"char"`` or a SentencePiece model file. ``options`` go to ``DataCheck``.
    A model that cannot be measured is a finding, and the data is checked without it.
    """
    manifests, notes = (manifests, []) if manifests else own_manifests(hparams)
    tokenize = _load_tokenizer(tokenizer) if tokenizer else None
    try:
        keys = find_keys(hparams) if keys is None else keys
        if tokenize is None and keys and hparams.value("token_type") == "char":
            tokenize = _load_tokenizer("char")
        with muted():  # Keeps the warnings of our trials out of the report.
            result, frame_rate = _measure(hparams, keys, for_ctc=tokenize is not None)
    except ModelError as error:
        result, tokenize, frame_rate = _without_model(hparams, shorten(str(error))), None, None
        options["check_rate"] = stated_rate(hparams) is not None

    result.notes += notes
    known = {"data_root": hparams.value("data_root") or hparams.value("data_folder")}
    known["data_folder"] = hparams.value("data_folder")
    if not options.get("read_audio", True):  # No path is opened, so any folder will do.
        known = {name: value or name for name, value in known.items()}
    replacements = {name: value for name, value in known.items() if value} | dict(replacements)
    options["text_key"] = options.get("text_key") or hparams.value("text_key")
    check = DataCheck(result, replacements, tokenize, frame_rate, **options)
    for path in dict.fromkeys(manifests):
        check.run(path)
    if not check.read_audio:
        result.notes.append("No audio was read: lengths are the declared durations.")
    return result


def _measure(
    hparams: Hparams, keys: Sequence[str], for_ctc: bool
) -> tuple[Result, FrameRate | None]:
    pipeline = Pipeline(hparams, keys)
    result = Result(hparams.path, pipeline.keys, pipeline.sample_rate)
    result.min_samples, result.limiting_layer = pipeline.minimum()
    if keys and (missing := left_out(hparams, keys)):
        result.notes.append(
            f"--pipeline leaves out {', '.join(missing)}. The whole model may need longer audio."
        )
    frame_rate = pipeline.frame_rate(result.min_samples) if for_ctc else None
    if for_ctc and frame_rate is None:
        message = (
            "The pipeline's output frames do not come at a steady rate, so CTC targets were not "
            "checked. End --pipeline at the module that feeds the CTC layer."
        )
        result.findings.append(Finding("model", None, message))
    result.yaml_changes, result.min_samples_after_changes = yaml_changes(
        hparams, pipeline, result.min_samples, result.limiting_layer
    )
    return result, frame_rate


def _without_model(hparams: Hparams, reason: str) -> Result:
    rate = stated_rate(hparams)
    message = (
        "The model was not measured, so no utterance was held against its minimum or its CTC "
        f"frames. {reason.rstrip('.')}. Try the recipe's own code on its worst batches with "
        f"`robust-sb run --dry-run train.py {hparams.path}`. Or name the modules from waveform to "
        "encoder output with --pipeline, or ask for the data alone with --pipeline none."
    )
    result = Result(hparams.path, [], rate or USUAL_RATE, not_measured=reason)
    result.findings.append(Finding("model", None, message))
    if rate is None:
        result.notes.append(f"{hparams.path} has no sample_rate, so rates were not compared.")
    return result


def _load_tokenizer(name: str) -> Callable[[str], Sequence[Any]]:
    if name == "char":
        return lambda text: " ".join(text.split())
    try:
        return sentencepiece.SentencePieceProcessor(model_file=name).encode
    except (OSError, RuntimeError) as error:
        raise CheckError(
            f"Cannot load the tokenizer {name} ({error}). Give a SentencePiece model, or 'char'."
        ) from error


def own_manifests(hparams: Hparams) -> tuple[list[str], list[str]]:
    """The manifests that the YAML names for its splits, and notes on any that are missing."""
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
            f"There is no {', '.join(missing)}. If the recipe writes its manifests, let it run "
            "that far first."
        )
    if unfilled:
        flags = ", ".join(f"--{key}" for key in sorted(unfilled))
        gaps.append(f"The YAML's splits depend on a !PLACEHOLDER. Pass {flags}.")
    if not found:
        cause = " ".join(gaps) or f"{hparams.path} has no key such as train_csv."
        raise CheckError(f"No manifest was found. {cause} Or name one with --manifest.")
    return found, [f"The manifests are the YAML's own: {', '.join(found)}.", *gaps]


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

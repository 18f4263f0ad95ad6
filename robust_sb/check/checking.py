"""The check from start to end: measure the model, then go through the manifests."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sentencepiece

from robust_sb.check.advice import yaml_changes
from robust_sb.check.coverage import left_out
from robust_sb.check.data import DataCheck
from robust_sb.check.hparams import Hparams
from robust_sb.check.manifests import own_manifests
from robust_sb.check.pipeline import FrameRate, Pipeline, find_keys, stated_rate
from robust_sb.check.result import CheckError, Finding, ModelError, Result
from robust_sb.core.muting import muted
from robust_sb.corpus.errors import shorten
from robust_sb.swap.policy import USUAL_RATE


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

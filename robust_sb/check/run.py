"""The check from start to end: measure the model, then go through the manifests."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sentencepiece

from robust_sb.check.advice import yaml_changes
from robust_sb.check.data import DataCheck
from robust_sb.check.hparams import Hparams
from robust_sb.check.pipeline import FrameRate, Pipeline, find_keys
from robust_sb.check.result import CheckError, Finding, Result
from robust_sb.check.snapshot import preserved


def run_check(
    hparams: Hparams,
    manifests: Sequence[str],
    keys: Sequence[str] | None,
    tokenizer: str | None,
    replacements: Mapping[str, str],
    **options: Any,
) -> Result:
    """Check ``manifests`` against the modules under ``keys``, or under the usual keys if None.

    ``tokenizer`` is ``"char"`` or a SentencePiece model file. ``options`` go to ``DataCheck``.
    """
    keys = find_keys(hparams) if keys is None else keys
    if tokenizer is None and keys and hparams.value("token_type") == "char":
        tokenizer = "char"
    tokenize = _load_tokenizer(tokenizer) if tokenizer else None
    with preserved():  # Keeps the warnings of our trials out of the report.
        result, frame_rate = _measure(hparams, keys, for_ctc=tokenize is not None)

    known = {"data_root": hparams.value("data_root") or hparams.value("data_folder")}
    known["data_folder"] = hparams.value("data_folder")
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


def _load_tokenizer(name: str) -> Callable[[str], Sequence[Any]]:
    if name == "char":
        return lambda text: " ".join(text.split())
    try:
        return sentencepiece.SentencePieceProcessor(model_file=name).encode
    except (OSError, RuntimeError) as error:
        raise CheckError(
            f"Cannot load the tokenizer {name} ({error}). Give a SentencePiece model, or 'char'."
        ) from error

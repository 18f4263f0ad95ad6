"""Load a recogniser, and refuse one that cannot be right."""

import importlib.util
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from speechbrain.inference import ASR as stock
from speechbrain.processing.features import InputNormalization

from robust_sb.check.hparams import Hparams
from robust_sb.core.context import patched
from robust_sb.core.diagnosis import describe
from robust_sb.inference import ASR
from robust_sb.shipping import recognisers
from robust_sb.shipping.export import run_folder_of
from robust_sb.shipping.folder import HYPERPARAMS
from robust_sb.shipping.inputs import TranscribeError
from robust_sb.swap.conversion import convert
from robust_sb.swap.defaults import is_pretrained
from robust_sb.swap.policy import Policy, recorded_with_weights

CONFIG = "config.json"
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_recogniser(
    model: object, device: str | None, precision: str = "fp32", language: str | None = None
) -> recognisers.Recogniser:
    """From a folder, a hub name, or a SpeechBrain interface that is loaded already."""
    if precision not in PRECISIONS:
        raise TranscribeError(f"The precision is one of {', '.join(PRECISIONS)}, not {precision}.")
    if isinstance(model, stock.EncoderASR | stock.EncoderDecoderASR | stock.WhisperASR):
        (recorded_with_weights(model) or Policy()).apply(model, unset=None)
        recogniser, device = _of_interface(model, language), model.device
    elif isinstance(model, str | os.PathLike):
        device = device or ("cuda:0" if torch.cuda.is_available() else "cpu")
        recogniser = _named(os.fspath(model), device, language)
    else:
        raise TranscribeError(
            f"The model is a {type(model).__name__}. Give a folder, a hub name, or an EncoderASR, "
            "EncoderDecoderASR or WhisperASR."
        )
    if recogniser.fills_window:
        _require("silero_vad", "Whisper")
    is_on = precision != "fp32"
    recogniser.autocast = torch.autocast(torch.device(device).type, PRECISIONS[precision], is_on)
    return recogniser


def _named(name: str, device: str, language: str | None) -> recognisers.Recogniser:
    if run := run_folder_of(Path(name)):
        raise TranscribeError(f"{name} is a training run, not a model. {_way_to_a_model(run)}")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise TranscribeError(f"Cannot use the device {device!r}. {describe(error)}") from error
    try:
        if yaml := _file_of(name, HYPERPARAMS):
            return _of_interface(_interface(name, Hparams(yaml), device), language)
        if _file_of(name, CONFIG):
            return _from_transformers(name, device, language)
    except TranscribeError:
        raise
    except Exception as error:  # A model's YAML may name any code.
        raise TranscribeError(f"Cannot load {name}. {describe(error)}") from error
    raise TranscribeError(
        f"{name} is neither a folder nor a reachable model on the hub with a {HYPERPARAMS} or a "
        f"{CONFIG}."
    )


def _way_to_a_model(run: Path) -> str:
    if (run / "pretrained" / HYPERPARAMS).is_file():
        return f"Give {run / 'pretrained'}."
    script = next((file.name for file in run.glob("*.py")), "train.py")  # SpeechBrain copies it.
    command = ["robust-sb", "export", "--to", run / "pretrained", script, run / HYPERPARAMS]
    return f"Where you trained it, run: {shlex.join(map(str, command))}"


def _file_of(model: str, name: str) -> str | None:
    if os.path.exists(model):
        return str(file) if (file := Path(model, name)).is_file() else None
    try:
        return huggingface_hub.hf_hub_download(model, name)
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError):
        return None


def _interface(source: str, hparams: Hparams, device: str) -> Any:
    kind: Any = ASR.EncoderASR if "decoding_function" in hparams else ASR.EncoderDecoderASR
    kind = ASR.WhisperASR if "whisper" in hparams else kind
    needed = {"pretrainer", "modules", *kind.HPARAMS_NEEDED}
    if "fea_streaming_extractor" in hparams or not all(key in hparams for key in needed):
        raise TranscribeError(
            f"{hparams.path} is not written for EncoderASR, EncoderDecoderASR or WhisperASR. "
            "robust-sb export makes a training run into such a folder."
        )
    loaded, load = set[int](), torch.nn.Module.load_state_dict

    def load_and_note(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(module, *args, **kwargs)
        weights = module.state_dict(keep_vars=True).items()
        loaded.update(id(weight) for key, weight in weights if key not in result.missing_keys)
        return result

    with (
        tempfile.TemporaryDirectory() as links,
        patched(torch.nn.Module, load_state_dict=load_and_note),
    ):
        model = kind.from_hparams(source, savedir=links, run_opts={"device": device})
    for path, part in model.mods.named_modules(remove_duplicate=False):
        loaded.update(map(id, part.parameters() if is_pretrained(part) else ()))
        is_blank = (
            isinstance(part, InputNormalization) and part.norm_type == "global" and not part.count
        )
        is_drawn = any(id(weight) not in loaded for weight in part.parameters(recurse=False))
        if (is_blank or is_drawn) and path.startswith(("encoder", "decoder", "transformer")):
            raise TranscribeError(
                f"{source} loads no weights into modules.{path}. List it, or what holds it, in the "
                "pretrainer's loadables, with a file that has its keys."
            )
    return model


def _of_interface(asr: Any, language: str | None) -> recognisers.Recogniser:
    if isinstance(asr, stock.WhisperASR):
        if language:
            token = asr.mods.whisper.to_language_token(language)
            asr.mods.decoder.set_lang_tokens(torch.tensor(token, device=asr.device))
        return recognisers.SpeechBrainsWhisper(asr)
    if language:
        raise TranscribeError("Only Whisper and MMS take a language. Leave it out.")
    if hasattr(asr.tokenizer, "__len__") and not len(asr.tokenizer):
        raise TranscribeError(
            "The model's tokenizer is empty. List it in the pretrainer's loadables."
        )
    return recognisers.SpeechBrain(asr)


def _from_transformers(name: str, device: str, language: str | None) -> recognisers.Recogniser:
    _require("transformers", name)
    import transformers

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    is_ctc = any(kind.endswith("ForCTC") for kind in config.architectures or ())
    if not (is_ctc or config.model_type == "whisper"):
        kinds = ", ".join(config.architectures or [config.model_type])
        raise TranscribeError(f"{name} holds a {kinds}. Give a model with a CTC head, or Whisper.")
    extractor, tokenizer = transformers.AutoFeatureExtractor.from_pretrained(name), None
    with suppress(OSError, TypeError, ValueError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer is None or (not is_ctc and 2 * len(tokenizer) < config.vocab_size):
        raise TranscribeError(
            f"{name} has no tokenizer. Add its base model's, with save_pretrained."
        )
    kind: Any = transformers.AutoModelForCTC if is_ctc else transformers.AutoModelForSpeechSeq2Seq
    model, report = kind.from_pretrained(name, output_loading_info=True)
    # That embedding is used only in training.
    if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise TranscribeError(f"{name} has no weights for {missing[0]}. Give a trained model.")
    if language and getattr(config, "adapter_attn_dim", None):
        model.load_adapter(language)
        tokenizer.set_target_lang(language)
    elif language and not getattr(model.generation_config, "is_multilingual", False):
        raise TranscribeError(f"{name} knows one language only. Leave the language out.")
    model = model.to(device, torch.float32).eval()
    if is_ctc:
        return recognisers.CTC(convert(model), extractor, tokenizer)
    whisper = recognisers.Whisper(model, extractor, tokenizer)
    if language:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        whisper.language = f"<|{TO_LANGUAGE_CODE.get(language.lower(), language.lower())}|>"
        if whisper.language not in model.generation_config.lang_to_id:
            raise TranscribeError(f"{name} knows no language {language!r}. Give a code such as en.")
    return whisper


def _require(package: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TranscribeError(f"{user} needs {package}: pip install 'robust-sb[transformers]'.")

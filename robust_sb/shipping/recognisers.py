"""SpeechBrain's and transformers' recognisers behind one method, from clips to texts."""

import importlib.util
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from speechbrain.inference import ASR as stock
from speechbrain.utils.data_utils import batch_pad_right
from torch import Tensor

from robust_sb.check.hparams import Hparams
from robust_sb.core.diagnosis import describe
from robust_sb.core.padding import extend
from robust_sb.inference import ASR
from robust_sb.ragged.relative import carry, carry_both, own_frames
from robust_sb.ragged.tensor import plain
from robust_sb.shipping.export import run_folder_of
from robust_sb.shipping.inputs import LONGEST_PASS, Clip, TranscribeError
from robust_sb.swap.conversion import convert
from robust_sb.swap.policy import Policy, recorded_with_weights
from robust_sb.swap.proxy import Proxy

HYPERPARAMS, CONFIG = "hyperparams.yaml", "config.json"


class Recogniser:
    """A long recording is read in ``window`` seconds, with ``context`` seconds on each side.

    Only a CTC model can tell which words belong to the context, so the others share just a pause.
    """

    sample_rate: int
    window: float = 15
    context: float = 0.05

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        """The text of each clip's own part. No clip is empty."""
        raise NotImplementedError

    def padded_size(self, samples: int) -> int:
        """The samples that a clip of this length takes up in a batch."""
        return samples


class _SpeechBrain(Recogniser):
    def __init__(self, interface: Any) -> None:
        self.interface, self.sample_rate = interface, interface.audio_normalizer.sample_rate
        self.is_whisper = isinstance(interface, stock.WhisperASR)
        if isinstance(interface, stock.EncoderASR):
            self.context = 1
        if self.is_whisper:
            self.window = LONGEST_PASS

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        asr = self.interface
        wavs, lengths = batch_pad_right([clip.samples for clip in clips])
        if isinstance(asr, stock.EncoderASR) and not all(map(_is_whole, clips)):
            scores = asr.encode_batch(*carry_both(wavs, lengths))
            scores, lengths = batch_pad_right(_own_frames(scores, clips))
            decoder = Proxy(asr, encode_batch=lambda *_: scores)
            return stock.EncoderASR.transcribe_batch(decoder, wavs, lengths)[0]
        texts = asr.transcribe_batch(wavs, lengths)[0]
        return [" ".join(text) if isinstance(text, list) else text for text in texts]

    def padded_size(self, samples: int) -> int:
        return LONGEST_PASS * self.sample_rate if self.is_whisper else samples


class _Transformers(Recogniser):
    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        self.model, self.extractor, self.tokenizer = model, extractor, tokenizer
        self.sample_rate = extractor.sampling_rate

    def _inputs(self, clips: Sequence[Clip], least: int = 0, **options: Any) -> Any:
        audio = [extend(clip.samples, 0, least).numpy() for clip in clips]
        options |= {"return_attention_mask": True, "return_tensors": "pt"}
        inputs = self.extractor(audio, sampling_rate=self.sample_rate, **options)
        return inputs.to(self.model.device).to(self.model.dtype)


class _CTC(_Transformers):
    context = 1

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        name = self.model.main_input_name
        # Extractors of features fail on less than a few of their windows.
        least = 0 if name == "input_values" else self.sample_rate // 20
        inputs = self._inputs(clips, least, padding=True)
        mask = next(value for key, value in inputs.items() if key.endswith("mask"))
        inputs[name] = carry(inputs[name], mask.sum(1) / mask.size(1))
        logits = self.model(**inputs).logits
        rows = _own_frames(logits, clips)
        return [self.tokenizer.decode(row.argmax(-1).tolist()) for row in rows]


class _Whisper(_Transformers):
    window = LONGEST_PASS

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        tokens = self.model.generate(**self._inputs(clips))
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def padded_size(self, samples: int) -> int:
        return LONGEST_PASS * self.sample_rate


def _is_whole(clip: Clip) -> bool:
    return (clip.start, clip.stop) == (0, len(clip.samples))


def _own_frames(scores: Tensor, clips: Sequence[Clip]) -> list[Tensor]:
    """Each row's frames, less those of its context."""
    rows = []
    for row, count, clip in zip(plain(scores), own_frames(scores).tolist(), clips, strict=True):
        start, stop = (round(count * n / len(clip.samples)) for n in (clip.start, clip.stop))
        rows.append(row[min(start, count - 1) : max(stop, start + 1)])
    return rows


def load_recogniser(model: Any, device: str | None) -> Recogniser:
    """From a folder, a hub name, or a SpeechBrain interface that is loaded already."""
    if isinstance(model, stock.EncoderASR | stock.EncoderDecoderASR | stock.WhisperASR):
        (recorded_with_weights(model) or Policy()).apply(model, unset=None)
        return _SpeechBrain(model)
    if not isinstance(model, str | os.PathLike):
        raise TranscribeError(
            f"The model is a {type(model).__name__}. Give a folder, a hub name, or an EncoderASR, "
            "EncoderDecoderASR or WhisperASR."
        )
    name, device = os.fspath(model), device or ("cuda:0" if torch.cuda.is_available() else "cpu")
    if run := run_folder_of(Path(name)):
        raise TranscribeError(f"{name} is a training run, not a model. {_way_to_a_model(run)}")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise TranscribeError(f"Cannot use the device {device!r}. {describe(error)}") from error
    try:
        if yaml := _file_of(name, HYPERPARAMS):
            return _SpeechBrain(_interface(name, Hparams(yaml), device))
        if _file_of(name, CONFIG):
            return _from_transformers(name, device)
    except TranscribeError:
        raise
    except Exception as error:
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
    with tempfile.TemporaryDirectory() as links:
        return kind.from_hparams(source, savedir=links, run_opts={"device": device})


def _from_transformers(name: str, device: str) -> Recogniser:
    if importlib.util.find_spec("transformers") is None:
        raise TranscribeError(f"{name} needs transformers: pip install 'robust-sb[transformers]'.")
    import transformers

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    is_ctc = any(kind.endswith("ForCTC") for kind in config.architectures or ())
    if not (is_ctc or config.model_type == "whisper"):
        kinds = ", ".join(config.architectures or [config.model_type])
        raise TranscribeError(f"{name} holds a {kinds}. Give a model with a CTC head, or Whisper.")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kind: Any = transformers.AutoModelForCTC if is_ctc else transformers.AutoModelForSpeechSeq2Seq
    model = kind.from_pretrained(name).to(device).eval()
    parts = extractor, tokenizer
    return _CTC(convert(model), *parts) if is_ctc else _Whisper(model, *parts)

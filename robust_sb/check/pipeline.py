"""A recipe's path from waveform to encoder output: its keys, and what can be measured on it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from robust_sb.check.hparams import DOWNLOADS, Hparams
from robust_sb.check.min_length import call_with_lengths, run_at_length, search_min_length
from robust_sb.check.report import CheckError, ModelError
from robust_sb.compat.torch_internals import children
from robust_sb.core import diagnosis
from robust_sb.swap.given import encoder_of
from robust_sb.swap.policy import USUAL_RATE
from robust_sb.swap.statistics import fill_in_statistics

_LATER_KEY = re.compile(
    r"(^|_)(lm|dec|decoder|classifier|searcher|scorer|aligner|tjoint|quantizer|mbart)(_|$)", re.I
)
_HARMLESS_CLASS = re.compile(
    r"\.(Linear|Embedding|Dropout|\w*Softmax|\w*ReLU|GELU|Swish|Tanh|Sigmoid|Identity|VanillaNN"
    r"|LayerNorm|InputNormalization|\w*Sequential|ModuleList|ModuleDict|EncoderWrapper"
    r"|\w*LM|Classifier|Pretrainer|AdaptedModel|LoRA)$"
)
_MODEL_CLASS = re.compile(r"\.lobes\.(models|downsampling)\.")
_FEATURE_KEYS = ("compute_features", "normalize", "mean_var_norm", "mean_var_norm_input")
_MODEL_KEYS = ("CNN", "Transformer", "enc", "encoder", "embedding_model")
USUAL_KEYS = (*_FEATURE_KEYS, *_MODEL_KEYS, "model")


def left_out(hparams: Hparams, keys: Sequence[str]) -> list[str]:
    """The modules that ``keys`` do not hold, and that may run before the encoder's output.

    Only the recipe's code knows how its modules connect. So each counts, unless its name or its
    classes show that it comes after the encoder, or cannot need a length.
    """
    listed = hparams.needs(["modules"])

    def matters(key: str) -> bool:
        classes = hparams.classes(key)
        if key not in listed:  # Frozen models are often kept out of `modules`.
            classes = [c for c in classes if _MODEL_CLASS.search(c) or DOWNLOADS.search(c)]
            if not hparams.tag(key).startswith(("!new:", "!apply:")):
                return False
        return not all(map(_HARMLESS_CLASS.search, classes))

    later = hparams.needs(key for key in hparams if _LATER_KEY.search(key) and key in listed)
    accounted = hparams.needs(keys) | {key for key in later if not hparams.downloads(key)}
    return [
        key
        for key in hparams
        if key not in accounted and not _LATER_KEY.search(key) and matters(key)
    ]


@dataclass(frozen=True)
class FrameRate:
    """Frame number ``frames`` first appears at ``samples``, and another every ``hop`` samples."""

    samples: int
    frames: int
    hop: int

    def __call__(self, num_samples: int) -> int:
        return max(self.frames + (num_samples - self.samples) // self.hop, 1)


def find_keys(hparams: Hparams) -> list[str]:
    """The usual keys that the file has, in order. A container stands in for what it holds.

    Raises ``ModelError`` unless they are the whole way from the waveform to the encoder's output.
    """
    present = [key for key in USUAL_KEYS if key in hparams and hparams.is_object(key)]
    if "model" in present and not _is_the_encoder(hparams, present):
        present.remove("model")
    present = [key for key in hparams if hparams.is_on_disk(key) and key not in present] + present
    holds = {key: hparams.needs([key]) for key in present}
    outer = [key for key in present if not any(key in holds[k] for k in present if k != key)]
    keys = sorted(outer, key=lambda key: min(i for i, k in enumerate(present) if k in holds[key]))
    missing = left_out(hparams, keys)
    if download := next(filter(hparams.downloads, missing), None):
        raise ModelError(
            f"{download} would download a model, so it is not built. If it is wav2vec 2.0, WavLM, "
            "HuBERT or Whisper, give a folder that holds it as its source."
        )
    if missing:
        raise ModelError(f"Only the recipe's code tells how to run {', '.join(missing)}.")
    if set(present) <= set(_FEATURE_KEYS):
        raise ModelError(f"{hparams.path} has no encoder under any of {', '.join(_MODEL_KEYS)}.")
    return keys


def _is_the_encoder(hparams: Hparams, present: list[str]) -> bool:
    """Whether the key ``model`` is the encoder. In most recipes it only lists what is trained."""
    is_list = hparams.tag("model").endswith(("ModuleList", "ModuleDict"))
    is_alone = set(present).isdisjoint(_MODEL_KEYS) and "compute_features" in present
    return is_alone and hparams.tag("model").startswith("!new:") and not is_list


def stated_rate(hparams: Hparams) -> int | None:
    """The YAML's ``sample_rate``, if it has one."""
    rate = hparams.value("sample_rate")
    if rate and (not isinstance(rate, int | float) or rate < 1):
        raise CheckError(f"sample_rate must be a number of Hz, not {rate!r}.")
    return int(rate) if rate else None


class Pipeline:
    """The modules under ``keys``, run one after the other in eval mode.

    Attributes
    ----------
    root : torch.nn.Module
        Every module that was built, under its key, the innermost definitions first.
    sample_rate : int
        The YAML's ``sample_rate``, else that of its features, else 16 kHz as in SpeechBrain.
    """

    def __init__(self, hparams: Hparams, keys: Sequence[str]) -> None:
        for key in keys:
            if key not in hparams:
                raise CheckError(f"--pipeline names {key!r}, which is not a key of {hparams.path}.")
        with _shared_weights():
            built = hparams.build(list(keys)) if keys else {}
        self.keys = list(keys)
        self.stages = [built[key] for key in keys]
        self.root = torch.nn.Module()
        for key in sorted(built, key=lambda key: len(hparams.needs([key]))):
            if isinstance(built[key], torch.nn.Module):
                children(self.root)[key] = built[key].eval()
        fill_in_statistics(self.root.modules())
        rates = [getattr(module, "sample_rate", None) for module in self.root.modules()]
        self.sample_rate = stated_rate(hparams) or int(next(filter(None, rates), USUAL_RATE))
        noise = torch.Generator().manual_seed(0)
        self.example = 0.1 * torch.randn(1, self.sample_rate, generator=noise)

    def __call__(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = _call(stage, x)
        return x

    def minimum(self) -> tuple[int, str | None]:
        """The fewest samples that run, and the path of the layer that fails on one fewer."""
        try:
            samples = search_min_length(self, self.example)
        except Exception as error:
            where = diagnosis.module_that_raised(error, self.root) or "the pipeline"
            raise ModelError(
                f"{' -> '.join(self.keys)} does not run on a waveform. In {where}: "
                f"{diagnosis.describe(error).rstrip('.')}."
            ) from error
        culprit = None
        with diagnosis.watch_for_nan(self.root) as not_finite:
            try:
                if samples > 1:
                    run_at_length(self, self.example, samples - 1)
            except Exception as error:
                culprit = diagnosis.module_that_raised(error, self.root)
        return samples, culprit or next(iter(not_finite), None)

    @torch.no_grad()
    def frame_rate(self, min_samples: int) -> FrameRate | None:
        """How output frames follow from samples, or None if they do not come at a steady rate."""
        base = max(min_samples, self.sample_rate // 10)
        far = base + 2 * self.sample_rate
        x = self.example.repeat(1, far // self.sample_rate + 1)[:, :far]
        sizes = [far]
        for stage in self.stages:
            x = _call(stage, x)
            sizes.append(x.size(1))
        # The costly last stages usually keep the length, so the search can do without them.
        front = self.stages[: sizes.index(sizes[-1])]

        def frames(length: int, stages: list[Any] = front) -> int:
            x = self.example[:, torch.arange(length) % self.sample_rate]
            for stage in stages:
                x = _call(stage, x)
            return x.size(1)

        count = frames(base) + 1
        if not front or sizes[-1] < count + 2:
            return None
        first = diagnosis.first_true(lambda n: frames(n) >= count, far, base)
        hop = diagnosis.first_true(lambda n: frames(n) > count, far, first) - first
        rate = FrameRate(first, count, hop)
        last = far - (far - first) % hop
        holds = all(frames(n, self.stages) == rate(n) for n in (base, last - 1, last))
        return rate if holds else None


@contextmanager
def _shared_weights() -> Iterator[None]:
    """Let large weights of one role and shape share memory, since lengths depend on shapes alone.

    A stack of equal layers then takes the memory of one.
    """
    pool: dict[tuple[Any, ...], Tensor] = {}

    def share(module: torch.nn.Module, name: str, weight: Tensor | None) -> None:
        if weight is not None and not is_lazy(weight) and weight.numel() >= 2**16:
            role = (type(module), name, weight.shape, weight.dtype, weight.device)
            weight.data = pool.setdefault(role, weight.data)

    with register_module_parameter_registration_hook(share):
        yield


def _call(stage: Any, x: Tensor) -> Tensor:
    """Run one stage. A Transformer's ``encode`` is called, as its ``forward`` needs tokens."""
    call = encoder_of(stage) if isinstance(stage, torch.nn.Module) else stage
    output = call_with_lengths(call, x)
    return output[0] if isinstance(output, tuple | list) else output

"""The classes that ``convert`` gives to transformers' own wav2vec 2.0, WavLM and HuBERT models."""

import inspect
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from robust_sb.core import padding
from robust_sb.core.ctc import NEVER
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_plain_cpu, on_host
from robust_sb.integrations.huggingface import internals, steps
from robust_sb.ragged.tensor import plain
from robust_sb.swap.following import bind
from robust_sb.swap.layer import Layer
from robust_sb.swap.packed import in_groups
from robust_sb.swap.registry import derive


class WaveformModel(Layer):
    """Takes any number of samples. If ``length_aware``, ``attention_mask`` ends each row."""

    config: Any
    training: bool

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        stock: Any = cls.__bases__[-1]
        if not issubclass(stock, WaveformModel):
            cls.forward = _forward_like(stock.forward)  # type: ignore[method-assign]

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        internals.introduce_class(self, transformers.PreTrainedModel)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        return steps.output_frames(self, num_frames)

    def _call(self, x: Tensor, mask: Any, num_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stock's ``forward``, on enough samples and with the steps that make it exact."""
        if x.dim() != 2:
            raise ValueError(
                f"{self._path} takes [batch, samples] but got {list(x.shape)}. Mix the channels "
                "down to one, or add a batch axis."
            )
        self._require_frames(x)
        if self.length_aware and num_frames is None and mask is not None:
            num_frames = _frames_in(mask, x)
        samples, g = self._frames(x, None, num_frames), steps.window(self.config)
        self._report_short(x, samples, g.window, f"extends them ({self.fallback})")

        def run(x: Tensor, own: Frames | None) -> Any:
            ready = self._ready(x, mask if own is samples else None, own)
            return self._stock.forward(*ready, *args, **kwargs)

        is_per_row = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        if samples is None or self.training or is_per_row or not isinstance(self, Encoder):
            return run(x, samples)
        return plain(in_groups(self, run, x, samples))

    def _ready(self, x: Tensor, mask: Any, samples: Frames | None) -> tuple[Any, Tensor, Any]:
        """The model, samples and attention mask on which to run stock's ``forward``."""
        g = steps.window(self.config)
        if samples is not None and not samples.are_all(x.size(1)):
            if not samples.are_all(g.window):
                x = samples.pad(x, g, self.fallback)
            elif isinstance(self, Encoder):  # A head leaves this to its encoder.
                x = samples.fill(x)
            samples = samples.map(lambda counts: counts.clamp(min=g.window))
            return self._stand_in(samples), x, samples.mask(x)
        if x.size(1) < g.window + g.stride:  # There is one frame, and every row has it.
            x, mask = padding.pad(x, 1, g, self.fallback), None
        return self._stand_in(None) if self._is_under_a_span(x) else self, x, mask

    def _is_under_a_span(self, x: Tensor) -> bool:
        """Whether stock's masking would fail on ``x``."""
        g, span = steps.window(self.config), self.config.mask_time_length
        return self.training and x.size(-1) < g.window + (span - 1) * g.stride

    def _stand_in(self, samples: Frames | None) -> Any:
        parts = self._steps(samples)
        return internals.ModelProxy(self, **parts) if parts else self

    def _steps(self, samples: Frames | None) -> dict[str, Any]:
        """What takes the place of children and methods, for padded ``samples`` or a whole batch."""
        raise NotImplementedError


class Encoder(WaveformModel):
    """The extractor and the transformer, with no head."""

    encoder: Any

    def _steps(self, samples: Frames | None) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        frames = None
        if samples is not None:
            frames = steps.hidden_frames(self.config, samples)
            parts["feature_extractor"] = partial(steps.extract, self, samples)
            parts["encoder"] = partial(steps.transformer, self.encoder, frames)
            parts["adapter"] = bind(
                getattr(self, "adapter", None), self._site.child("adapter"), frames
            )
        if self.training:
            parts[internals.MASK_SPANS] = partial(steps.mask_spans, self, frames)
        return parts


class Head(WaveformModel):
    """An encoder with a head that treats each frame by itself, or pools by the mask."""

    base_model: Any
    base_model_prefix: str

    def _steps(self, samples: Frames | None) -> dict[str, Any]:
        if samples is None:
            return {}
        return {self.base_model_prefix: partial(self.base_model, num_frames=samples)}


class CTCHead(Head):
    """The padding predicts the blank, so a decoder that knows no lengths adds nothing there."""

    lm_head: Any

    def _steps(self, samples: Frames | None) -> dict[str, Any]:
        parts = super()._steps(samples)
        if samples is not None and self.config.pad_token_id is not None:
            parts["lm_head"] = partial(self._logits, samples.map(self.output_frames))
        return parts

    def _logits(self, frames: Frames, x: Tensor) -> Tensor:
        logits = self.lm_head(x)
        is_token = torch.arange(logits.size(2), device=x.device) != self.config.pad_token_id
        return torch.where(frames.mask(x).unsqueeze(2), logits, is_token.to(logits) * NEVER)


class PoolingHead(Head):
    """An encoder with a head that pools over time, so that its output has no padding."""

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """The size of axis 1 for every row, since that axis holds classes and no frames."""
        return torch.full_like(num_frames, self.config.num_labels)


def _forward_like(stock: Any) -> Any:
    """A ``forward`` that shows stock's arguments, from which ``Trainer`` picks its columns."""
    run = WaveformModel._call
    uncompiled = torch.compiler.disable(run)

    def forward(
        self: WaveformModel,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        num_frames: Any = None,
        **kwargs: Any,
    ) -> Any:
        given: Any = (self, input_values, attention_mask, num_frames, *args)
        if torch.compiler.is_dynamo_compiling():  # It cannot trace a stand-in for the model.
            if self.length_aware and not (attention_mask is None and num_frames is None):
                self._warn_once("compiled", "runs uncompiled, since it is length-aware.")
                return uncompiled(*given, **kwargs)
            if self._is_under_a_span(input_values):
                return uncompiled(*given, **kwargs)
        return run(*given, **kwargs)

    theirs = inspect.signature(stock).parameters.values()
    ours = inspect.signature(forward).parameters["num_frames"]
    vars(forward)["__signature__"] = inspect.Signature(
        sorted([*theirs, ours], key=lambda parameter: parameter.kind)
    )
    forward.__doc__ = stock.__doc__
    return forward


def _frames_in(mask: Tensor, x: Tensor) -> Frames:
    if mask.dim() != 2 or mask.size(0) != x.size(0) or mask.size(1) > x.size(1):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)} for input of shape {list(x.shape)}. "
            "Pass one value for each sample."
        )
    own = mask != 0
    if is_plain_cpu(own) and (own[:, 1:] > own[:, :-1]).any():
        raise ValueError(
            "attention_mask has padding before speech, but these models take a row's speech to "
            "start at its first sample. Pad on the right."
        )
    return Frames(on_host(own.sum(1)))


_HEADS = {"Model": Encoder, "ForCTC": CTCHead, "ForSequenceClassification": PoolingHead}
for _head, _base in (_HEADS | {"ForAudioFrameClassification": Head}).items():
    for _name in (family + _head for family in ("Wav2Vec2", "WavLM", "Hubert")):
        if hasattr(transformers, _name):
            globals()[_name] = derive(_base, getattr(transformers, _name), __name__)

"""The steps of wav2vec 2.0, WavLM and HuBERT that an attention mask does not make exact."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import children, is_watched, parts_of
from robust_sb.core import padding
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing, is_plain_cpu, upload
from robust_sb.core.padding import Geometry
from robust_sb.fast.packing import Packing
from robust_sb.integrations.huggingface import internals
from robust_sb.ragged.relative import with_frames
from robust_sb.ragged.tensor import plain
from robust_sb.swap import auditing
from robust_sb.swap.batch_norm import on_own_frames
from robust_sb.swap.packed import repays_packing, with_kernels
from robust_sb.swap.proxy import Proxy

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


def window(config: Any, layers: int | None = None) -> Geometry:
    """The extractor's first ``layers``, or all, as one convolution: 400 samples every 320."""
    size = stride = 1
    for kernel, step in zip(config.conv_kernel[:layers], config.conv_stride, strict=False):
        size, stride = size + (kernel - 1) * stride, stride * step
    return Geometry(0, 0, size, stride, "constant")


def hidden_frames(config: Any, samples: Frames, layers: int | None = None) -> Frames:
    """The frames that the extractor's first ``layers``, or all, make of ``samples``."""
    return samples.map(partial(padding.frames_after, g=window(config, layers)))


def output_frames(model: Any, num_samples: Tensor) -> Tensor:
    """How many frames ``model`` returns: at least one, unless the row is empty."""
    enough = num_samples.clamp(min=window(model.config).window)
    return internals.output_lengths(model, enough) * (num_samples > 0)


def extract(model: Any, samples: Frames, x: Tensor) -> Tensor:
    """The convolutional features ``[batch, channels, time]`` of rows of at least one window.

    A CPU is faster on single rows. Reentrant checkpoints under DDP allow only one call a step.
    """
    extractor, g = model.feature_extractor, window(model.config)
    first, *rest = extractor.conv_layers
    # A forward that was set on the instance, as by accelerate, would ignore a copy's parts.
    is_bound = not is_capturing() and any("forward" in vars(part) for part in (extractor, first))
    if is_bound or (is_plain_cpu(x) and not internals.is_checkpointed(extractor)):
        y = auditing.ByRow(extractor).on_frames(x, samples)
        return padding.extend(y, 2, (x.size(1) - g.window) // g.stride + 1)
    if isinstance(getattr(first, "layer_norm", None), torch.nn.GroupNorm):
        frames = hidden_frames(model.config, samples, layers=1)
        first = _with(first, layer_norm=partial(channel_norm, first.layer_norm, frames))
        extractor = _with(extractor, conv_layers=[first, *rest])
    return extractor(x)


def transformer(encoder: Any, frames: Frames, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run ``encoder`` on the whole batch. Its matrix products leave out the padding."""
    parts, positions = {}, encoder.pos_conv_embed
    if getattr(positions, "batch_norm", None) is not None:  # The convolution must see zeros.
        norm = partial(batch_norm, positions.batch_norm, frames)
        parts["pos_conv_embed"] = _with(positions, batch_norm=norm)
    if frames.is_known and any(frames.tolist()) and repays_packing(x, frames):
        parts["layers"] = [_packed(layer, Packing.of(frames, x, 0)) for layer in encoder.layers]
    return (_with(encoder, **parts) if parts else encoder)(x, *args, **kwargs)


def mask_spans(
    model: Any,
    frames: Frames | None,
    x: Tensor,
    mask_time_indices: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The masking of training. With ``frames``, each row draws the spans that it would alone."""
    stock: Callable[..., Tensor] = getattr(model, internals.MASK_SPANS)
    config = model.config
    if mask_time_indices is not None or not (config.apply_spec_augment and config.mask_time_prob):
        return stock(x, mask_time_indices, **kwargs)
    if frames is not None and not (is_capturing() or config.mask_feature_prob):
        # Drawn on the host, where ones stand in for the embedding, since each row would wait twice.
        marker = _with(model, masked_spec_embed=torch.ones(1, device="cpu"))
        blank = with_frames(torch.zeros(*x.shape[:2], 1, device="cpu"), frames)
        spans = plain(
            auditing.ByRow(partial(mask_spans, marker, None)).run(auditing.Arguments((blank,), {}))
        )
        return stock(x, upload(padding.extend(spans[..., 0] > 0, 1, x.size(1)), x.device))
    if frames is not None and not is_capturing():
        y = auditing.ByRow(partial(mask_spans, model, None)).on_frames(x, frames)
        return padding.extend(y, 1, x.size(1))
    if x.size(1) < config.mask_time_length:
        model._warn_once(
            "masking",
            f"got {x.size(1)} frames, too few for a masked span of {config.mask_time_length}. "
            "Such utterances are trained on without time masks. This is said once per model.",
        )
        # An empty mask keeps the mask embedding in the graph, as DDP expects.
        mask_time_indices = x.new_zeros(x.shape[:2], dtype=torch.bool)
    return stock(x, mask_time_indices, **kwargs)


class _Packed(Proxy):
    """A layer that runs on own frames only. WavLM's attention takes its weights without a call."""

    def __call__(self, x: Tensor) -> Tensor:
        layer = self._target
        if not is_watched(layer, *parts_of(layer)):
            parts = {name: with_kernels(part) for name, part in children(layer).items()}
            # An adapter may read its children's weights, where transformers' code only calls them.
            is_library = type(layer).__module__.startswith("transformers.")
            layer = _with(layer, **parts) if is_library else with_kernels(layer)
        return self.packing.unpack(layer(self.packing.pack(x)))


def _packed(layer: Any, packing: Packing) -> Any:
    if not {"attention", "feed_forward"} <= children(layer).keys():  # It has been wrapped.
        return layer
    projections = {
        name: _Packed(part, packing=packing)
        for name, part in layer.attention.named_children()
        if name in _PROJECTIONS and not packing.is_tight  # Each would launch three operators more.
    }
    attention = _with(layer.attention, **projections)
    return _with(
        layer, attention=attention, feed_forward=_Packed(layer.feed_forward, packing=packing)
    )


def _with(module: Any, **parts: Any) -> Any:
    """A shallow copy with other ``parts``. Unlike a ``Proxy``, it keeps hooks and checkpointing."""
    twin = copy.copy(module)
    vars(twin).update(parts)
    return twin


def standardise(x: Tensor, frames: Frames, eps: float = 1e-5) -> Tensor:
    """Zero mean and unit variance over each row's own frames and all the axes after time."""
    trailing = tuple(range(frames.dim, x.dim()))

    def mean(values: Tensor) -> Tensor:
        return frames.mean(values).mean(trailing, keepdim=True)

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = frames.fill(wide - mean(wide))
    return (centred * (mean(centred.square()) + eps).rsqrt()).to(x.dtype)


def channel_norm(norm: torch.nn.GroupNorm, frames: Frames, x: Tensor) -> Tensor:
    """``norm``, which has a group for each channel, on ``[batch, channels, time]``."""
    y = standardise(x, frames.along(2), norm.eps)
    return torch.addcmul(norm.bias.unsqueeze(1), y, norm.weight.unsqueeze(1)).to(x.dtype)


def batch_norm(norm: torch.nn.Module, frames: Frames, x: Tensor) -> Tensor:
    """``norm`` on the own frames of ``[batch, channels, time]``, with zeros after them."""
    frames = frames.along(2)
    return on_own_frames(norm, frames, x) if norm.training else frames.fill(norm(x))
